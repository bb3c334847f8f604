//! Shows a saved decision's inputs to a policy or a filter again, and says which of them the case lacks.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use pointsman_protocol::gauges::Selector;
use pointsman_protocol::prompt::{Prompt, Route};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::cluster::accounting::{Load, LoadColumns};
use crate::cluster::settings::Settings;
use crate::counters::Counters;
use crate::fleet::{Reading, ServedModel, Worker, WorkerSpec};
use crate::policy::decisions::seen::TenantFacts;
use crate::policy::decisions::{CandidateRow, Case, CaseWorker};
use crate::policy::{Deployment, Evaluation, HoldLeft, Input, Kind, Named, Reads, Snapshot, StartError};
use crate::request::tenant_loads::TenantLoad;
use crate::request::tenants::{Caller, Tenant, Terms};
use crate::request::{Request, RequestParts};
use crate::sessions::residency::SessionView;
use crate::types::{Clock, Millis, Position, Time, Tokens};

/// Stands for a name that the case does not have.
const WITHHELD: &str = "withheld";
const MAX_FIELD_DEPTH: usize = 16;

/// What the user gives of the request, besides the case.
#[derive(Default)]
pub struct Supplied {
    pub headers: HeaderMap,
    pub body: Option<Bytes>,
}

pub struct Replayed {
    pub evaluation: Evaluation,
    /// The workers that the rule was shown.
    pub workers: Vec<Arc<str>>,
    /// What the rule asked for and may not have got as it was, each in a few words.
    pub lacks: Vec<String>,
}

pub fn replay(case: &Case, deployment: &Deployment, supplied: &Supplied) -> Result<Replayed, StartError> {
    let names = case.workers.iter().take(1).flat_map(|worker| worker.gauges.keys());
    let engine_metrics = names.map(|name| (name.clone(), Selector::default())).collect();
    let cluster = Cluster::new(Settings { engine_metrics, ..Settings::default() }, Clock::stopped());
    cluster.clock().advance_to(Time::from_ms(case.facts.now_ms));

    // A filter is also shown the workers that filters removed.
    let is_filter = deployment.program.kind() == Kind::Filter;
    let shown_count = if is_filter { case.workers.len() } else { case.record.candidates.len() };
    let shown =
        case.workers.get(..shown_count).filter(|shown| !shown.is_empty()).ok_or("the case lacks its workers")?;
    let mut snapshot = snapshot(&cluster, case, shown, request(&cluster, case, supplied)?)?;
    if is_filter {
        snapshot.penalty_ms = None;
    }
    let snapshot = Arc::new(snapshot);

    let mut instance = deployment.start(cluster.clock(), 0)?;
    instance.reseed(u64::from_str_radix(&case.seed, 16)?);
    let evaluation = instance.select(&snapshot);

    let mut lacks = lacks(case, &evaluation.reads, supplied, &snapshot.request);
    if evaluation.has_read_loads && shown.len() > case.record.candidates.len() {
        lacks.push("the loads of the workers that filters removed".to_owned());
    }
    lacks.push("its own memory of earlier requests, if it keeps any, since it has started afresh".to_owned());
    Ok(Replayed { evaluation, workers: shown.iter().map(|worker| worker.url.clone()).collect(), lacks })
}

/// The names of that kind whose values the case has kept, each with its value.
fn kept_values(case: &Case, kind: Named) -> impl Iterator<Item = (&str, &str)> {
    let reads = case.record.read.iter().filter(move |read| read.kind == kind);
    reads.filter_map(|read| Some((&*read.name, read.value.as_deref()?)))
}

/// The name of the tenant or the session.
fn kept_name(case: &Case, kind: Named) -> &str {
    kept_values(case, kind).next().map_or(WITHHELD, |(_, value)| value)
}

fn kept_headers(case: &Case) -> HeaderMap {
    let mut kept = HeaderMap::new();
    for (name, value) in kept_values(case, Named::Header) {
        if let Ok(name) = name.parse::<HeaderName>()
            && let Ok(value) = value.parse()
        {
            kept.append(name, value);
        }
    }
    kept
}

/// A body with the fields that the case has kept.
fn kept_body(case: &Case) -> Bytes {
    let mut body = json!({"model": case.model, "stream": case.facts.is_streamed});
    if let Some(limit) = case.output_limit {
        body["max_tokens"] = (limit as u64).into();
    }
    for (pointer, text) in kept_values(case, Named::Field) {
        let mut field = &mut body;
        for key in pointer.split('/').skip(1).take(MAX_FIELD_DEPTH) {
            if !field.is_object() {
                *field = json!({});
            }
            field = &mut field[key.replace("~1", "/").replace("~0", "~")];
        }
        *field = serde_json::from_str::<Value>(text).unwrap_or_default();
    }
    body.to_string().into()
}

fn tenant(case: &Case) -> Option<Arc<Tenant>> {
    let TenantFacts { weight, max_in_flight, limits, .. } = case.facts.tenant?;

    // The tenant is limited to a list of models only if the rule asked about one that it may not use.
    let asked_models = || case.record.read.iter().filter(|read| read.kind == Named::Model);
    let allowed = asked_models().filter(|read| read.is_present).map(|read| read.name.clone()).collect();
    let models = asked_models().any(|read| !read.is_present).then_some(allowed);

    let tenant = Tenant::with_separation(kept_name(case, Named::Tenant), false);
    tenant.amend(Terms { weight: Some(weight.into()), max_in_flight, limits, models });
    Some(tenant)
}

fn request(cluster: &Cluster, case: &Case, supplied: &Supplied) -> Result<Request, StartError> {
    let Case { facts, record, .. } = case;
    let mut headers = kept_headers(case);
    headers.extend(supplied.headers.clone());
    let body = supplied.body.clone().unwrap_or_else(|| kept_body(case));

    let mut parts = RequestParts {
        id: record.summary.request_id.clone(),
        uri: case.path.parse()?,
        headers,
        model: ServedModel::plain(&case.model),
        body_bytes: body.len(),
        prompt: Prompt::parse(Route::of(&case.path), body)?,
        caller: Caller::new(tenant(case), facts.priority),
    };
    if facts.has_session && supplied.body.is_none() && supplied.headers.is_empty() {
        parts.headers.entry("x-session-id").or_insert(kept_name(case, Named::Session).parse()?);
    }

    let request = cluster.prepare(parts);
    let media = facts.media.unwrap_or(request.media);
    Ok(Request { prompt_tokens: Tokens(record.summary.prompt_tokens), media, ..request })
}

fn add_worker(cluster: &Cluster, case: &Case, worker: &CaseWorker) -> Result<Arc<Worker>, StartError> {
    let added = cluster.add_worker(WorkerSpec {
        weight: worker.weight,
        labels: worker.labels.clone(),
        models: worker.model.iter().map(|model| model.to_string()).collect(),
        ..WorkerSpec::new(worker.url.parse()?, case.record.summary.worker_type)
    })?;
    if let Some(tokens) = worker.context_length {
        cluster.engine_listed(&added.engine, vec![json!({"id": case.model, "max_model_len": tokens})]);
    }
    Ok(added)
}

fn figure(worker: &CaseWorker, input: Input) -> Option<f64> {
    worker.figures.get(&input).copied().map(f64::from)
}

/// `row` is None for a worker that a filter removed.
fn load(worker: &CaseWorker, row: Option<&CandidateRow>, now: Time) -> Load {
    let count = |input| figure(worker, input).unwrap_or(0.0);
    let prefill_tokens = Tokens(row.map_or(0, |row| row.prefill_tokens));
    let prefill_rate = figure(worker, Input::PrefillRate).unwrap_or(1.0);
    let prefilled_for = Millis(prefill_tokens.as_f64() / prefill_rate - count(Input::PrefillWaitMs));
    Load {
        in_flight: row.map_or(0, |row| row.in_flight as u32),
        sessions: count(Input::Sessions) as u32,
        prefill_tokens,
        active_tokens: Tokens(row.map_or(0, |row| row.active_tokens)),
        resident_sessions: count(Input::ResidentSessions) as u32,
        resident_tokens: Tokens::from_f64(count(Input::ResidentTokens)),
        leaving_tokens: Tokens::from_f64(count(Input::LeavingTokens)),
        kv_capacity: Tokens::from_f64(count(Input::KvCapacity)),
        unheard_tokens: count(Input::UnheardTokens) as u32,
        reservations: 0,
        prefill_rate,
        prefilling_since: now - prefilled_for,
    }
}

fn reading(worker: &CaseWorker, now: Time) -> Reading {
    Reading {
        running: figure(worker, Input::Running),
        waiting: figure(worker, Input::Waiting),
        kv_usage: figure(worker, Input::KvUsage),
        external: figure(worker, Input::External),
        adapters: None,
        named: worker.gauges.values().copied().collect(),
        expires: now + Millis(1.0),
    }
}

fn snapshot(cluster: &Cluster, case: &Case, shown: &[CaseWorker], request: Request) -> Result<Snapshot, StartError> {
    let facts = &case.facts;
    let rows = &case.record.candidates;
    let now = cluster.now();

    let add = |worker| add_worker(cluster, case, worker);
    let workers: Vec<_> = cluster.fleet().change(|| shown.iter().map(add).collect::<Result<_, _>>())?;
    let mut loads = vec![Load::default(); workers.len()];
    for (at, (worker, saved)) in workers.iter().zip(shown).enumerate() {
        loads[worker.slot().index()] = load(saved, rows.get(at), now);
        cluster.gauges().set(worker.slot(), reading(saved, now));
    }

    let position = |at: Option<u32>| at.filter(|at| (*at as usize) < workers.len()).map(Position);
    let session = SessionView {
        turns: case.record.session.map_or(0, |session| session.earlier_turns),
        in_flight: facts.session_in_flight,
        resident_for: case.record.session.and_then(|session| session.resident_ms).map(|ms| Millis(ms.into())),
        tokens: facts.session_tokens,
        last_worker: position(facts.inferred_home),
        own_tokens_there: facts.own_tokens_there,
        window: Millis(facts.residency_ms.into()),
        eviction_share: facts.eviction_share.map(f64::from),
        return_share: facts.return_share.map(f64::from),
    };
    let hold = HoldLeft { can_hold: facts.can_hold, time: Millis(facts.hold_left_ms.into()) };
    let column = |input| shown.iter().map(|worker| figure(worker, input)).collect();
    let tenant_load = facts.tenant.map(|tenant| TenantLoad {
        in_flight: tenant.in_flight.into(),
        active_tokens: Tokens::from_f64(tenant.active_tokens.into()),
    });

    Ok(Snapshot {
        request: Arc::new(request),
        ticket: facts.ticket,
        now,
        held: Millis(case.record.summary.held_ms),
        hold,
        cache_hold: hold,
        waiters: None,
        tenant_held: facts.tenant.map_or(0, |tenant| tenant.held),
        others_held: facts.others_held,
        tenant_load: tenant_load.unwrap_or_default(),
        pool: case.record.summary.worker_type,
        loads: LoadColumns::new(&loads),
        gauges: cluster.gauges().clone(),
        counters: Counters::recorded(cluster.clock().clone(), case.record.counters.clone()),
        cached_tokens: (0..workers.len()).map(|at| rows.get(at).map_or(0.0, |row| row.cached_tokens as f64)).collect(),
        penalty_ms: column(Input::PenaltyMs),
        yielding_tokens: column(Input::YieldingTokens),
        session_home: position(facts.session_home),
        session,
        prefill_worker: case.prefill_worker.as_ref().map(add).transpose()?,
        candidates: Arc::new(workers.into_iter().collect()),
        keeps_client_values: false,
    })
}

/// Describes each thing that the replayed rule read and that the case lacks.
fn lacks(case: &Case, reads: &Reads, supplied: &Supplied, request: &Request) -> Vec<String> {
    // The request that is replayed has no adapter, so the rule does not come to ask where that was loaded.
    let mut asked = reads.asked;
    if case.asked.contains(&Input::Adapters) {
        asked.add(Input::Adapters);
    }

    let mut lacks = Vec::new();
    lacks.extend(asked.iter().filter_map(|input| lacking_input(case, supplied, request, input)));
    lacks.extend(reads.names().filter_map(|(kind, name, _)| lacking_name(case, supplied, request, kind, name)));
    for (_, read) in &reads.counters {
        if !case.record.counters.iter().any(|known| known.name == read.name && known.window_ms == read.window_ms) {
            lacks.push(format!("the counter {}, which the live rules did not read", read.name));
        }
    }
    for (name, _) in &reads.gauges {
        if !case.workers[0].gauges.contains_key(name) {
            lacks.push(format!("the gauge {name}, which the live rules did not read"));
        }
    }
    lacks
}

fn lacking_input(case: &Case, supplied: &Supplied, request: &Request, input: Input) -> Option<String> {
    match input {
        Input::Tokens if !case.facts.has_tokens || !request.prompt.tokens().is_empty() => None,
        Input::Text | Input::OutputLimit if supplied.body.is_some() => None,
        Input::Tokens => Some("the prompt's tokens".to_owned()),
        Input::Text => Some("the prompt's text, which --body gives".to_owned()),
        Input::InferredSession => Some("the inferred session's name and pause".to_owned()),
        Input::Adapters => Some("which workers had the adapter loaded".to_owned()),
        Input::Waiters => Some("the other requests that waited for a cache".to_owned()),
        _ if case.asked.contains(&input) || case.workers[0].figures.contains_key(&input) => None,
        _ => Some(format!("{input}, which the live policy did not read")),
    }
}

fn lacking_name(case: &Case, supplied: &Supplied, request: &Request, kind: Named, name: &str) -> Option<String> {
    let recorded = case.record.read.iter().find(|read| read.kind == kind && read.name == name);
    if recorded.is_some_and(|read| read.value.is_some() || !read.is_present) {
        return None;
    }
    match kind {
        Named::Header if supplied.headers.contains_key(name) => None,
        Named::Header => Some(format!("the header {name}, which --header gives")),
        Named::Field if supplied.body.is_some() || ["/stream", "/model"].contains(&name) => None,
        Named::Field => Some(format!("the field {name}, which --body gives")),
        Named::Label => None,
        Named::Model if recorded.is_some() => None,
        Named::Model => Some(format!("whether the tenant may use the model {name}")),
        Named::Session if !case.facts.has_session => None,
        Named::Session if request.session().is_some_and(|session| session != WITHHELD) => None,
        Named::Session => Some("the session's name".to_owned()),
        Named::Tenant if case.facts.tenant.is_none() => None,
        Named::Tenant => Some("the tenant's name".to_owned()),
    }
}
