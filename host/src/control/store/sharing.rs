//! Keeps the store in step with the other replicas'.
//!
//! The server has one record, which is replaced only by a replica that has read the last. So two pushes at once are made
//! one after the other. Every replica has the whole record too, and puts it back if the server has lost it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;

use super::{PolicyStore, State};
use crate::control::lineup::{Lineup, stamp_after};
use crate::control::record::{self, Components, Record, Revision};
use crate::net::Occasional;
use crate::sources::policy_server::PolicyServer;

const POLL: Duration = Duration::from_millis(250);
/// A server with no record may just have lost it. Running replicas have put it back by then.
const RESTORE_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Standing {
    pub revision: Revision,
    /// A later revision that this replica cannot run, and why.
    pub refusal: Option<(Revision, String)>,
    name: String,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Replica {
    /// Its host's name and its admin port.
    pub name: String,
    pub revision: u64,
    /// A later revision that it cannot run.
    pub refused: Option<u64>,
    pub reason: Option<String>,
}

impl PolicyStore {
    /// Follows the server for ever. `on_ready` is called once this replica runs what the others do, as far as it can know.
    pub async fn follow(&self, name: String, on_ready: impl FnOnce()) {
        let Some(server) = &self.server else { return std::future::pending().await };
        self.standing.lock().name = name;
        let beat = async {
            loop {
                _ = self.replicas().await;
                sleep(POLL * 4).await;
            }
        };
        tokio::join!(self.keep_up(server, on_ready), beat);
    }

    async fn keep_up(&self, server: &PolicyServer, on_ready: impl FnOnce()) -> Infallible {
        let (mut on_ready, warnings) = (Some(on_ready), Occasional::default());
        let mut empty_since = None;
        loop {
            let mut guard = self.state.lock().await;
            let state = &mut *guard;
            let is_ready = match self.catch_up(server, state).await {
                Ok(()) => {
                    let (stamp, has_refused) = {
                        let standing = self.standing.lock();
                        (standing.revision.stamp, standing.refusal.is_some())
                    };
                    let is_settled =
                        stamp > 0 || empty_since.get_or_insert_with(Instant::now).elapsed() >= RESTORE_PATIENCE;
                    if is_settled && !has_refused && !std::mem::replace(&mut state.was_shared, true) {
                        self.keep_or_warn(state).await;
                    }
                    is_settled && !has_refused
                }
                Err(cause) => {
                    if warnings.is_due() {
                        tracing::warn!(cause = format!("{cause:#}"), "the shared policy cannot be read");
                    }
                    empty_since = None;
                    state.was_shared || self.revision() > 0
                }
            };
            on_ready.take_if(|_| is_ready).into_iter().for_each(|on_ready| on_ready());
            drop(guard);
            sleep(POLL).await;
        }
    }

    /// The same at once, for one that needs this replica to be current.
    pub(in crate::control) async fn catch_up_now(&self, server: &PolicyServer) -> anyhow::Result<()> {
        self.catch_up(server, &mut *self.state.lock().await).await
    }

    async fn catch_up(&self, server: &PolicyServer, state: &mut State) -> anyhow::Result<()> {
        let (own, refused) = {
            let standing = self.standing.lock();
            (standing.revision, standing.refusal.as_ref().map(|(refused, _)| refused.stamp))
        };
        let (record, components) = Record::of(&state.lineup, own);
        let (stamp, is_whole) = server.stamp(components.keys()).await?;
        if stamp > own.stamp {
            return if refused == Some(stamp) { Ok(()) } else { self.adopt(server, state).await };
        }
        if !state.unshared.is_empty() {
            let on_server = server.record().await?.map(|json| record::parse::<Record>(&json)).transpose()?;
            if on_server.unwrap_or_default().places != record.places {
                let revision = Revision { number: own.number + 1, stamp: stamp_after(own.stamp) };
                if !self.share(stamp, &Record { revision, ..record }, &components).await? {
                    return Ok(());
                }
                self.standing.lock().revision = revision;
                self.keep_or_warn(state).await;
            }
            state.unshared.clear();
        } else if own.stamp > 0 && (stamp < own.stamp || !is_whole) && self.share(stamp, &record, &components).await? {
            self.standing.lock().refusal = None;
            tracing::warn!(
                revision = own.number,
                "the server had lost the shared policy, and has it again from this replica"
            );
        }
        Ok(())
    }

    async fn adopt(&self, server: &PolicyServer, state: &mut State) -> anyhow::Result<()> {
        let Some((record, components)) = self.fetch(server, state).await? else { return Ok(()) };
        let run = async {
            let lineup = self.resolve(state, &record, components).await?;
            let switch = self.prepare(state, &lineup).await?;
            anyhow::Ok(self.put_live(state, lineup, switch, record.revision).await?)
        };
        match run.await {
            Ok(()) => self.keep_or_warn(state).await,
            Err(cause) => {
                let (revision, cause) = (record.revision.number, format!("{cause:#}"));
                tracing::error!(revision, cause, "this replica cannot run the shared revision, and keeps what it has");
                self.standing.lock().refusal = Some((record.revision, cause));
            }
        }
        self.replicas().await.map(drop)
    }

    async fn fetch(&self, server: &PolicyServer, state: &State) -> anyhow::Result<Option<(Record, Components)>> {
        let Some(json) = server.record().await? else { return Ok(None) };
        let record: Record = record::parse(&json).context("the server's record")?;
        let mut components = Record::of(&state.lineup, Revision::default()).1;
        for sha256 in record.components() {
            if !components.contains_key(sha256) {
                let bytes = server.component(sha256).await.and_then(|bytes| record::verified(sha256, bytes));
                components.insert(sha256.to_owned(), bytes.context("a component on the server")?);
            }
        }
        Ok(Some((record, components)))
    }

    /// The newest lineup, here or on the server, with its revision and the server's stamp.
    pub(super) async fn latest(&self, state: &State) -> anyhow::Result<(Lineup, Revision, u64)> {
        let own = self.standing.lock().revision;
        let Some(server) = &self.server else { return Ok((state.lineup.clone(), own, 0)) };
        match self.fetch(server, state).await? {
            Some((record, components)) if record.revision.stamp > own.stamp => {
                Ok((self.resolve(state, &record, components).await?, record.revision, record.revision.stamp))
            }
            None if own.stamp == 0 && !state.was_shared => {
                anyhow::bail!("this replica is still waiting to hear from the others")
            }
            older => Ok((state.lineup.clone(), own, older.map_or(0, |(record, _)| record.revision.stamp))),
        }
    }

    /// False if the server's stamp is no longer `expected`.
    pub(super) async fn share(&self, expected: u64, record: &Record, components: &Components) -> anyhow::Result<bool> {
        let Some(server) = &self.server else { return Ok(true) };
        server.replace(expected, record.revision.stamp, &serde_json::to_vec(record)?, components).await
    }

    /// Tells the server how this replica stands, and lists all that have done so lately, by their ids.
    pub async fn replicas(&self) -> anyhow::Result<Vec<(String, Replica)>> {
        let Some(server) = &self.server else { return Ok(Vec::new()) };
        let own = {
            let Standing { revision, refusal, name } = &*self.standing.lock();
            let (refused, reason) = refusal.as_ref().map(|(revision, why)| (revision.number, why.clone())).unzip();
            Replica { name: name.clone(), revision: revision.number, refused, reason }
        };
        let heard = server.beat(&serde_json::to_string(&own)?).await?.into_iter();
        let mut replicas: Vec<_> =
            heard.filter_map(|(id, json)| Some((id, serde_json::from_str::<Replica>(&json).ok()?))).collect();
        replicas.sort_by(|a, b| a.1.name.cmp(&b.1.name));
        Ok(replicas)
    }
}
