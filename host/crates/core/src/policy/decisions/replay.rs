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
use crate::counters::{Counters, Recorded};
use crate::fleet::{Reading, ServedModel, Worker, WorkerSpec};
use crate::policy::decisions::seen::TenantFacts;
use crate::policy::decisions::{Case, CaseWorker};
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
    /// Those that it was shown.
    pub workers: Vec<Arc<str>>,
    /// What it asked for and may not have got as it was, each in a few words.
    pub lacks: Vec<String>,
}

pub fn replay(case: &Case, deployment: &Deployment, supplied: &Supplied) -> Result<Replayed, StartError> {
    let names = case.workers.iter().take(1).flat_map(|worker| worker.gauges.keys());
    let engine_metrics = names.map(|name| (name.clone(), Selector::default())).collect();
    let cluster = Cluster::new(Settings { engine_metrics, ..Settings::default() }, Clock::stopped());
    let is_filter = deployment.program.kind() == Kind::Filter;
    cluster.clock().advance_to(Time::from_ms(case.facts.now_ms));
    let shown = case.workers.get(..if is_filter { case.workers.len() } else { case.record.candidates.len() });
    let shown = shown.filter(|it| !it.is_empty()).ok_or("the case lacks its workers")?;
    let mut snapshot = snapshot(&cluster, case, shown, request(&cluster, case, supplied)?)?;
    snapshot.penalty_ms.take_if(|_| is_filter);
    let (snapshot, mut instance) = (Arc::new(snapshot), deployment.start(cluster.clock(), 0)?);
    instance.reseed(u64::from_str_radix(&case.seed, 16)?);
    let evaluation = instance.select(&snapshot);
    let mut lacks = lacks(case, &evaluation.reads, supplied, &snapshot.request);
    if evaluation.has_read_loads && shown.len() > case.record.candidates.len() {
        lacks.push("the loads of the workers that filters removed".to_owned());
    }
    lacks.push("its own memory of earlier requests, if it keeps any, since it has started afresh".to_owned());
    Ok(Replayed { evaluation, workers: shown.iter().map(|it| it.url.clone()).collect(), lacks })
}

fn request(cluster: &Cluster, case: &Case, supplied: &Supplied) -> Result<Request, StartError> {
    let (facts, record) = (&case.facts, &case.record);
    let kept = |kind| {
        record.read.iter().filter(move |it| it.kind == kind).filter_map(|it| Some((&*it.name, it.value.as_deref()?)))
    };
    let mut headers = HeaderMap::new();
    headers.extend(
        kept(Named::Header).filter_map(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))),
    );
    headers.extend(supplied.headers.clone());
    let mut body = json!({"model": case.model, "stream": facts.is_streamed});
    case.output_limit.inspect(|limit| body["max_tokens"] = (*limit as u64).into());
    for (pointer, text) in kept(Named::Field) {
        let keys =
            pointer.split('/').skip(1).take(MAX_FIELD_DEPTH).map(|key| key.replace("~1", "/").replace("~0", "~"));
        let place = keys.fold(&mut body, |place, key| {
            if !place.is_object() {
                *place = json!({});
            }
            &mut place[key]
        });
        *place = serde_json::from_str::<Value>(text).unwrap_or_default();
    }
    let body = supplied.body.clone().unwrap_or_else(|| body.to_string().into());
    let name = |kind| kept(kind).next().map_or(WITHHELD, |(_, value)| value);
    let asked_models = || record.read.iter().filter(|read| read.kind == Named::Model);
    let allowed = asked_models().filter(|read| read.is_present).map(|read| read.name.clone()).collect();
    let models = asked_models().any(|read| !read.is_present).then_some(allowed);
    let tenant = facts.tenant.map(|TenantFacts { weight, max_in_flight, limits, .. }| {
        let tenant = Tenant::with_separation(name(Named::Tenant), false);
        tenant.amend(Terms { weight: Some(weight.into()), max_in_flight, limits, models });
        tenant
    });
    let mut parts = RequestParts {
        id: record.summary.request_id.clone(),
        uri: case.path.parse()?,
        headers,
        model: ServedModel::plain(&case.model),
        body_bytes: body.len(),
        prompt: Prompt::parse(Route::of(&case.path), body)?,
        caller: Caller::new(tenant, facts.priority),
    };
    if facts.has_session && supplied.body.is_none() && supplied.headers.is_empty() {
        parts.headers.entry("x-session-id").or_insert(name(Named::Session).parse()?);
    }
    let request = cluster.prepare(parts);
    let media = facts.media.unwrap_or(request.media);
    Ok(Request { prompt_tokens: Tokens(record.summary.prompt_tokens), media, ..request })
}

fn add(cluster: &Cluster, case: &Case, worker: &CaseWorker) -> Result<Arc<Worker>, StartError> {
    let (weight, labels, models) =
        (worker.weight, worker.labels.clone(), worker.model.iter().map(|it| it.to_string()).collect());
    let spec = WorkerSpec::new(worker.url.parse()?, case.record.summary.worker_type);
    let added = cluster.add_worker(WorkerSpec { weight, labels, models, ..spec })?;
    if let Some(tokens) = worker.context_length {
        cluster.engine_listed(&added.engine, vec![json!({"id": case.model, "max_model_len": tokens})]);
    }
    Ok(added)
}

fn snapshot(cluster: &Cluster, case: &Case, shown: &[CaseWorker], request: Request) -> Result<Snapshot, StartError> {
    let (facts, rows, now) = (&case.facts, &case.record.candidates, cluster.now());
    let workers: Vec<_> =
        cluster.fleet().change(|| shown.iter().map(|it| add(cluster, case, it)).collect::<Result<_, _>>())?;
    let mut loads = vec![Load::default(); workers.len()];
    for (at, (worker, CaseWorker { figures, gauges, .. })) in workers.iter().zip(shown).enumerate() {
        let figure = |input| figures.get(&input).copied().map(f64::from);
        let count = |input| figure(input).unwrap_or(0.0);
        let prefill_tokens = Tokens(rows.get(at).map_or(0, |row| row.prefill_tokens));
        let prefill_rate = figure(Input::PrefillRate).unwrap_or(1.0);
        let prefilled_for = Millis(prefill_tokens.as_f64() / prefill_rate - count(Input::PrefillWaitMs));
        loads[worker.slot().index()] = Load {
            in_flight: rows.get(at).map_or(0, |row| row.in_flight as u32),
            sessions: count(Input::Sessions) as u32,
            prefill_tokens,
            active_tokens: Tokens(rows.get(at).map_or(0, |row| row.active_tokens)),
            resident_sessions: count(Input::ResidentSessions) as u32,
            resident_tokens: Tokens::from_f64(count(Input::ResidentTokens)),
            leaving_tokens: Tokens::from_f64(count(Input::LeavingTokens)),
            kv_capacity: Tokens::from_f64(count(Input::KvCapacity)),
            unheard_tokens: count(Input::UnheardTokens) as u32,
            reservations: 0,
            prefill_rate,
            prefilling_since: now - prefilled_for,
        };
        let [running, waiting, kv_usage, external] =
            [Input::Running, Input::Waiting, Input::KvUsage, Input::External].map(figure);
        let (named, expires) = (gauges.values().copied().collect(), now + Millis(1.0));
        let reading = Reading { running, waiting, kv_usage, external, adapters: None, named, expires };
        cluster.gauges().set(worker.slot(), reading);
    }
    let position = |at: Option<u32>| at.filter(|at| (*at as usize) < workers.len()).map(Position);
    let session = SessionView {
        turns: case.record.session.map_or(0, |it| it.earlier_turns),
        in_flight: facts.session_in_flight,
        resident_for: case.record.session.and_then(|it| it.resident_ms).map(|ms| Millis(ms.into())),
        tokens: facts.session_tokens,
        last_worker: position(facts.inferred_home),
        own_tokens_there: facts.own_tokens_there,
        window: Millis(facts.residency_ms.into()),
        eviction_share: facts.eviction_share.map(f64::from),
        return_share: facts.return_share.map(f64::from),
    };
    let hold = HoldLeft { can_hold: facts.can_hold, time: Millis(facts.hold_left_ms.into()) };
    let column = |input| shown.iter().map(|worker| worker.figures.get(&input).copied().map(f64::from)).collect();
    let tenant_load = facts.tenant.map(|it| TenantLoad {
        in_flight: it.in_flight.into(),
        active_tokens: Tokens::from_f64(it.active_tokens.into()),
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
        prefill_worker: case.prefill_worker.as_ref().map(|it| add(cluster, case, it)).transpose()?,
        candidates: Arc::new(workers.into_iter().collect()),
        keeps_client_values: false,
    })
}

fn lacks(case: &Case, reads: &Reads, supplied: &Supplied, request: &Request) -> Vec<String> {
    let has_body = supplied.body.is_some();
    let of_input = |input| match input {
        Input::Tokens if !case.facts.has_tokens || !request.prompt.tokens().is_empty() => None,
        Input::Tokens => Some("the prompt's tokens".to_owned()),
        Input::Text => (!has_body).then(|| "the prompt's text, which --body gives".to_owned()),
        Input::InferredSession => Some("the inferred session's name and pause".to_owned()),
        Input::Adapters => Some("which workers had the adapter loaded".to_owned()),
        Input::Waiters => Some("the other requests that waited for a cache".to_owned()),
        Input::OutputLimit if has_body => None,
        _ if case.asked.contains(&input) || case.workers[0].figures.contains_key(&input) => None,
        _ => Some(format!("{input}, which the live policy did not read")),
    };
    let of_name = |(kind, name, _): (Named, &str, bool)| {
        let recorded = case.record.read.iter().find(|it| it.kind == kind && it.name == name);
        let is_known = recorded.is_some_and(|it| it.value.is_some() || !it.is_present);
        let (is_supplied, what) = match kind {
            Named::Header => (supplied.headers.contains_key(name), format!("the header {name}, which --header gives")),
            Named::Field => {
                (has_body || ["/stream", "/model"].contains(&name), format!("the field {name}, which --body gives"))
            }
            Named::Label => return None,
            Named::Model => (recorded.is_some(), format!("whether the tenant may use the model {name}")),
            Named::Session => (
                !case.facts.has_session || request.session().is_some_and(|it| it != WITHHELD),
                "the session's name".to_owned(),
            ),
            Named::Tenant => (case.facts.tenant.is_none(), "the tenant's name".to_owned()),
        };
        (!is_known && !is_supplied).then_some(what)
    };
    // The request that is replayed has no adapter, so the rule does not come to ask where that was loaded.
    let mut asked = reads.asked;
    if case.asked.contains(&Input::Adapters) {
        asked.add(Input::Adapters);
    }
    let of_counter = |(_, read): &(_, Recorded)| {
        let is_known =
            case.record.counters.iter().any(|known| known.name == read.name && known.window_ms == read.window_ms);
        (!is_known).then(|| format!("the counter {}, which the live rules did not read", read.name))
    };
    let of_gauge = |(name, _): &(String, _)| {
        let is_known = case.workers[0].gauges.contains_key(name);
        (!is_known).then(|| format!("the gauge {name}, which the live rules did not read"))
    };
    let lacks = asked.iter().filter_map(of_input).chain(reads.names().filter_map(of_name));
    lacks.chain(reads.counters.iter().filter_map(of_counter)).chain(reads.gauges.iter().filter_map(of_gauge)).collect()
}
