//! The keys on a Valkey or Redis server through which replicas share their policies and trials.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, Pipeline, pipe};

/// A hash of the record and its stamp, and one of the components that it names.
const POLICY: &str = "pointsman:policy:1";
const COMPONENTS: &str = "pointsman:policy:1:components";
const REPLICAS: &str = "pointsman:policy:1:replicas";
/// The last trial's plan. What belongs to one trial is under this, a colon and its id.
const TRIAL: &str = "pointsman:trial:1";
const PATIENCE: Duration = Duration::from_secs(3);
/// For a command that carries components.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(120);
/// A replica that has not been heard for this long is no longer listed.
const SILENCE_SECS: u64 = 5;
/// How long a trial's figures are kept after the last that was written.
const TRIAL_KEPT_SECS: u64 = 7 * 86_400;

pub struct PolicyServer {
    client: Client,
    /// This replica's.
    pub id: String,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl PolicyServer {
    pub fn new(client: Client) -> Self {
        Self { client, id: format!("{:016x}", fastrand::u64(..)), connection: Mutex::default() }
    }

    async fn connect(&self, patience: Duration) -> anyhow::Result<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(PATIENCE)).set_response_timeout(Some(patience));
        self.client.get_multiplexed_async_connection_with_config(&config).await.context("the server cannot be reached")
    }

    /// The connection may have died since its last use, so a failure on it is tried once more on a new one.
    async fn ask<T: FromRedisValue>(&self, commands: &Pipeline) -> anyhow::Result<T> {
        let kept = self.connection.lock().clone();
        if let Some(mut connection) = kept
            && let Ok(answer) = commands.query_async(&mut connection).await
        {
            return Ok(answer);
        }
        *self.connection.lock() = None;
        let mut connection = self.connect(PATIENCE).await?;
        *self.connection.lock() = Some(connection.clone());
        Ok(commands.query_async(&mut connection).await?)
    }

    async fn transfer<T: FromRedisValue>(&self, commands: &Pipeline) -> anyhow::Result<T> {
        Ok(commands.query_async(&mut self.connect(TRANSFER_PATIENCE).await?).await?)
    }

    /// The record's stamp, or 0, and whether the server has all these components.
    pub async fn stamp(&self, components: impl Iterator<Item = &String>) -> anyhow::Result<(u64, bool)> {
        let (stamp, there): (Option<u64>, Vec<String>) =
            self.ask(pipe().hget(POLICY, "stamp").hkeys(COMPONENTS)).await?;
        Ok((stamp.unwrap_or(0), { components }.all(|it| there.contains(it))))
    }

    pub async fn record(&self) -> anyhow::Result<Option<Vec<u8>>> {
        self.ask(pipe().hget(POLICY, "record")).await.map(|(record,)| record)
    }

    pub async fn component(&self, sha256: &str) -> anyhow::Result<Vec<u8>> {
        let (bytes,): (Option<Vec<u8>>,) = self.transfer(pipe().hget(COMPONENTS, sha256)).await?;
        bytes.context("it is missing")
    }

    /// All at once, and only if the stamp is still `expected`. Says whether it was.
    pub async fn replace(
        &self,
        expected: u64,
        stamp: u64,
        record: &[u8],
        components: &BTreeMap<String, Bytes>,
    ) -> anyhow::Result<bool> {
        let mut connection = self.connect(TRANSFER_PATIENCE).await?;
        let mut look = pipe();
        look.cmd("WATCH").arg(&[POLICY, COMPONENTS]).ignore().hget(POLICY, "stamp").hkeys(COMPONENTS);
        let (found, there): (Option<u64>, Vec<String>) = look.query_async(&mut connection).await?;
        if found.unwrap_or(0) != expected {
            return Ok(false);
        }
        let mut write = pipe();
        write.atomic().hset(POLICY, "stamp", stamp).hset(POLICY, "record", record);
        components
            .iter()
            .filter(|(it, _)| !there.contains(it))
            .for_each(|(it, bytes)| _ = write.hset(COMPONENTS, it, &bytes[..]));
        there.iter().filter(|it| !components.contains_key(*it)).for_each(|it| _ = write.hdel(COMPONENTS, it));
        Ok(write.query_async::<Option<Vec<redis::Value>>>(&mut connection).await?.is_some())
    }

    /// Leaves this replica's word, and returns that of all who have lately, by their ids. Times are the server's.
    pub async fn beat(&self, word: &str) -> anyhow::Result<Vec<(String, String)>> {
        let ((now, _),): ((u64, u64),) = self.ask(pipe().cmd("TIME")).await?;
        let mut commands = pipe();
        commands
            .hset(REPLICAS, &self.id, format!("{now} {word}"))
            .ignore()
            .expire(REPLICAS, 60)
            .ignore()
            .hgetall(REPLICAS);
        let (all,): (Vec<(String, String)>,) = self.ask(&commands).await?;
        let (mut heard, mut forget) = (Vec::new(), pipe());
        for (id, text) in all {
            match text
                .split_once(' ')
                .filter(|(at, _)| at.parse().is_ok_and(|at: u64| now.abs_diff(at) <= SILENCE_SECS))
            {
                Some((_, word)) => heard.push((id, word.to_owned())),
                None => _ = forget.hdel(REPLICAS, id).ignore(),
            }
        }
        if !forget.is_empty() {
            self.ask::<()>(&forget).await?;
        }
        Ok(heard)
    }

    pub async fn trial(&self) -> anyhow::Result<Option<Vec<u8>>> {
        self.ask(pipe().get(TRIAL)).await.map(|(plan,)| plan)
    }

    pub async fn announce_trial(&self, plan: &[u8], component: &[u8]) -> anyhow::Result<()> {
        let mut commands = pipe();
        commands
            .atomic()
            .set_ex(format!("{TRIAL}:component"), component, TRIAL_KEPT_SECS)
            .ignore()
            .set(TRIAL, plan)
            .ignore();
        self.transfer(&commands).await
    }

    pub async fn trial_component(&self) -> anyhow::Result<Vec<u8>> {
        self.transfer(pipe().get(format!("{TRIAL}:component"))).await.map(|(bytes,)| bytes)
    }

    /// Sets a field of a trial, and returns them all. With `is_final`, a value that is there already stays.
    pub async fn trial_fields(
        &self,
        id: u64,
        field: &str,
        value: &[u8],
        is_final: bool,
    ) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
        let (key, mut commands) = (format!("{TRIAL}:{id}"), pipe());
        commands.cmd(if is_final { "HSETNX" } else { "HSET" }).arg(&key).arg(field).arg(value).ignore();
        commands
            .expire(&key, TRIAL_KEPT_SECS as i64)
            .ignore()
            .expire(TRIAL, TRIAL_KEPT_SECS as i64)
            .ignore()
            .hgetall(&key);
        self.ask(&commands).await.map(|(fields,)| fields)
    }
}
