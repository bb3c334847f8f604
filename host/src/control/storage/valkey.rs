//! The keys on a Valkey or Redis server through which replicas share their record.

use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use redis::aio::{ConnectionManager, ConnectionManagerConfig, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, FromRedisValue, Pipeline, pipe};
use tokio::runtime::Handle;
use xxhash_rust::xxh3::xxh3_128;

use super::{Head, Report, Server, decode, encode};
use crate::control::record::Record;
use crate::control::spec::{Components, verified};

/// A hash of the record and its tag, and one of the components that it names.
const RECORD: &str = "pointsman:policy:2";
const COMPONENTS: &str = "pointsman:policy:2:components";
/// The keys of version 1 are read and never written, since replicas of that release may still be running.
const RECORD_1: &str = "pointsman:policy:1";
const COMPONENTS_1: &str = "pointsman:policy:1:components";

const TIMEOUT: Duration = Duration::from_secs(2);
/// A command that carries components gets the time that they would take at this speed, too.
const LEAST_BYTES_PER_SECOND: f64 = 1e6;
/// A replica that has not been heard for this long is silent.
const SILENCE_SECS: u64 = 5;
/// How long a topic is kept after the last report under it.
const TOPIC_KEPT_SECS: i64 = 600;

pub struct Valkey {
    client: Client,
    /// Carries all commands but transfers, which would hold up the commands behind them.
    connection: ConnectionManager,
    runtime: Handle,
}

fn tag(own: Option<String>, stamp_1: Option<String>) -> Option<String> {
    (own.is_some() || stamp_1.is_some()).then(|| format!("{} {}", own.unwrap_or_default(), stamp_1.unwrap_or_default()))
}

async fn connect(client: &Client, bytes: usize) -> redis::RedisResult<MultiplexedConnection> {
    let response_timeout = TIMEOUT + Duration::from_secs_f64(bytes as f64 / LEAST_BYTES_PER_SECOND);
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(response_timeout));
    client.get_multiplexed_async_connection_with_config(&config).await
}

impl Valkey {
    /// Connects to nothing yet.
    pub fn new(client: Client) -> anyhow::Result<Self> {
        let config = ConnectionManagerConfig::new().set_number_of_retries(0);
        let config = config.set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        let connection = ConnectionManager::new_lazy_with_config(client.clone(), config)?;
        Ok(Self { client, connection, runtime: Handle::current() })
    }

    /// Runs `work` on the runtime and blocks for its result, so the caller must not be one of the runtime's threads.
    fn wait<T: Send + 'static>(
        &self,
        work: impl Future<Output = redis::RedisResult<T>> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (sender, answer) = std::sync::mpsc::channel();
        self.runtime.spawn(async move { _ = sender.send(work.await) });
        answer.recv()?.map_err(|cause| anyhow::anyhow!("the server does not answer as it should: {cause}"))
    }

    fn ask<T: FromRedisValue + Send + 'static>(&self, commands: &Pipeline) -> anyhow::Result<T> {
        let mut connection = self.connection.clone();
        let commands = commands.clone();
        self.wait(async move { commands.query_async(&mut connection).await })
    }

    /// None if the hash has no such field.
    fn fetch(&self, key: &'static str, field: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let (bytes,): (usize,) = self.ask(pipe().cmd("HSTRLEN").arg(key).arg(field))?;
        if bytes == 0 {
            return Ok(None);
        }
        let client = self.client.clone();
        let get = redis::Cmd::hget(key, field);
        self.wait(async move { get.query_async(&mut connect(&client, bytes).await?).await })
    }

    fn record_at(&self, key: &'static str) -> anyhow::Result<Record> {
        let Some(json) = self.fetch(key, "record")? else { return Ok(Record::default()) };
        decode(&String::from_utf8(json)?).with_context(|| format!("the server's record {key}"))
    }
}

impl Server for Valkey {
    fn head(&self) -> anyhow::Result<Head> {
        let (own, stamp_1, components, (secs, micros)): (_, _, _, (u64, u64)) =
            self.ask(pipe().hget(RECORD, "tag").hget(RECORD_1, "stamp").hkeys(COMPONENTS).cmd("TIME"))?;
        Ok(Head { tag: tag(own, stamp_1), components, now_ms: secs as f64 * 1e3 + micros as f64 / 1e3 })
    }

    fn load(&self) -> anyhow::Result<Record> {
        Ok(self.record_at(RECORD_1)?.merge(&self.record_at(RECORD)?))
    }

    fn component(&self, sha256: &str) -> anyhow::Result<Bytes> {
        for key in [COMPONENTS, COMPONENTS_1] {
            if let Some(bytes) = self.fetch(key, sha256)? {
                return verified(sha256, bytes);
            }
        }
        bail!("it is missing")
    }

    fn swap(&self, expected: Option<&str>, record: &Record, components: &Components) -> anyhow::Result<bool> {
        let client = self.client.clone();
        let json = encode(record)?;
        let components = components.clone();
        let expected = expected.map(str::to_owned);
        let there = self.head()?.components;
        let new_bytes = components.iter().filter(|(sha256, _)| !there.contains(*sha256)).map(|(_, bytes)| bytes.len());
        let bytes = json.len() + new_bytes.sum::<usize>();

        self.wait(async move {
            let mut connection = connect(&client, bytes).await?;
            let mut look = pipe();
            look.cmd("WATCH").arg(&[RECORD, RECORD_1, COMPONENTS]).ignore();
            look.hget(RECORD, "tag").hget(RECORD_1, "stamp").hkeys(COMPONENTS);
            let (own, stamp_1, there): (_, _, Vec<String>) = look.query_async(&mut connection).await?;
            if tag(own, stamp_1) != expected {
                return Ok(false);
            }

            let mut write = pipe();
            write
                .atomic()
                .hset(RECORD, "tag", format!("{:032x}", xxh3_128(json.as_bytes())))
                .hset(RECORD, "record", json);
            for (sha256, bytes) in components.iter().filter(|(sha256, _)| !there.contains(sha256)) {
                write.hset(COMPONENTS, sha256, &bytes[..]);
            }
            for sha256 in there.iter().filter(|sha256| !components.contains_key(*sha256)) {
                write.hdel(COMPONENTS, sha256);
            }
            Ok(write.query_async::<Option<Vec<redis::Value>>>(&mut connection).await?.is_some())
        })
    }

    fn exchange(&self, topic: &str, replica: &str, json: &str, keeps_all: bool) -> anyhow::Result<Vec<Report>> {
        let key = format!("{RECORD}:{topic}");
        let ((now, _),): ((u64, u64),) = self.ask(pipe().cmd("TIME"))?;
        let mut leave = pipe();
        leave
            .hset(&key, replica, format!("{now} {json}"))
            .ignore()
            .expire(&key, TOPIC_KEPT_SECS)
            .ignore()
            .hgetall(&key);
        let (all,): (Vec<(String, String)>,) = self.ask(&leave)?;

        let mut reports = Vec::new();
        let mut forget = pipe();
        for (replica, text) in all {
            let (at, json) = text.split_once(' ').unwrap_or_default();
            let is_silent = !at.parse().is_ok_and(|at: u64| now.abs_diff(at) <= SILENCE_SECS);
            if is_silent && !keeps_all {
                forget.hdel(&key, replica).ignore();
            } else {
                reports.push(Report { replica, json: json.to_owned(), is_silent });
            }
        }
        if !forget.is_empty() {
            self.ask::<()>(&forget)?;
        }
        Ok(reports)
    }
}
