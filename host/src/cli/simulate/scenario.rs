//! What `simulate` and `tune` share: the traffic, the fleet, the policies, and what is asked of them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::request::tenants::Tenant;
use pointsman_core::types::Clock;
use pointsman_sim::compare::{Contender, Questions};
use pointsman_sim::figures::{self, Figures};
use pointsman_sim::fit::{self, Fit};
use pointsman_sim::report::Traffic;
use pointsman_sim::slo::Limit;
use pointsman_sim::trace::{self, Hints, MAX_REQUESTS, Row, TimeUnit, Trace};
use pointsman_sim::{Objective, Routing, Setup, Workload};
use pointsman_wasm::builtins;

use super::fleet::{FleetOptions, within};
use super::lineup::{Entry, Lineup};
use crate::app::settings;
use crate::config::filters::FilterFlags;
use crate::config::options::{LogOptions, SandboxOptions, SessionAdmission};
use crate::config::plan::PolicySpec;
use crate::config::resolved::Options;
use crate::config::settings::GivenSettings;
use crate::config::source::PolicySource;
use crate::config::values::seconds;
use crate::control::{admission, limits, open};

const REQUESTS_PER_WORKER: usize = 500;
/// An agent that pauses for longer has been left by its user.
const LONG_PAUSE_MS: f64 = 600_000.0;

#[derive(Args)]
#[command(mut_arg("log_level", |level| level.default_value("error")))]
pub struct ScenarioArgs {
    #[command(flatten)]
    pub lineup: Lineup,
    /// The gateway's own file, for its workers, tenants, filters and policies
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A recording; a trace in Mooncake's, Bailian's, aiperf's, Azure's, BurstGPT's or Vidur's format; or a file or folder of kv-cache-tester's sessions
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    pub trace: Option<PathBuf>,
    /// The tokens that each of its hash_ids stands for [default: worked out]
    #[arg(long, requires = "trace", value_parser = value_parser!(u32).range(1..=1 << 20), value_name = "N")]
    block_tokens: Option<u32>,
    /// What its timestamps count [default: worked out]
    #[arg(long, requires = "trace", value_enum, ignore_case = true, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
    /// Made-up traffic, for when there is no trace
    #[arg(long, value_enum, ignore_case = true, default_value = "chat", value_name = "NAME")]
    workload: Workload,
    /// Stop after this many requests [default: all of a trace; of a workload, 500 for each worker]
    #[arg(long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_REQUESTS)), value_name = "N")]
    requests: Option<u32>,
    /// Multiplies the rate of arrivals. For the workloads, 0.5 is light and 1.5 is heavy
    #[arg(long, default_value_t = 1.0, value_parser = within(0.01..=1e4), value_name = "X")]
    load: f64,
    /// Play the sessions with this many agents, which send a turn only after the last reply and a pause
    #[arg(long, conflicts_with = "load", value_parser = value_parser!(u32).range(1..=i64::from(MAX_REQUESTS)), value_name = "N")]
    agents: Option<u32>,
    /// Cut the agents' longer pauses to this
    #[arg(long, requires = "agents", value_parser = within(0.0..=1e9), value_name = "SECS")]
    max_pause_secs: Option<f64>,
    /// Limits such as ttft_p95=1s, tpot=50ms or total_p99=30s; repeatable
    #[arg(long, value_delimiter = ',', value_name = "LIMIT")]
    pub slo: Vec<Limit>,
    /// What makes a policy better. A refused request counts as slower than any that was served
    #[arg(long, value_enum, ignore_case = true, default_value = "score", value_name = "WHAT")]
    objective: Objective,
    /// Whether sessions take turns while the KV caches cannot hold them all [default: auto]
    #[arg(long, value_enum, ignore_case = true, value_name = "WHEN")]
    session_admission: Option<SessionAdmission>,
    /// How long a request may be held [default: 240]
    #[arg(long, value_parser = seconds, value_name = "SECS")]
    max_hold_secs: Option<Duration>,
    /// Ask for whole replies, so that the gateway sees no first token
    #[arg(long)]
    no_stream: bool,
    /// For the workload and the policies' random numbers
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    #[command(flatten)]
    pub filters: FilterFlags,
    #[command(flatten)]
    fleet: FleetOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    pub log: LogOptions,
}

pub struct Scenario {
    pub rows: Vec<Row>,
    pub traffic: Traffic,
    pub setup: Setup,
    pub fit: Option<Fit>,
    pub measured: Option<Figures>,
    /// Each with its label. There is at least one.
    pub contenders: Vec<Contender>,
    pub questions: Questions,
}

impl ScenarioArgs {
    /// With no policy named, `wants_all` says whether every built-in runs or the default alone.
    pub fn load(&self, wants_all: bool) -> Result<Scenario> {
        ensure!(self.objective != Objective::Goodput || !self.slo.is_empty(), "--objective goodput needs --slo");
        let config = self.config.as_deref().map(Options::of_file).transpose()?;
        let hints = Hints {
            block_tokens: self.block_tokens,
            time_unit: self.time_unit,
            requests: self.requests.map(|count| count as usize),
            is_for_agents: self.agents.is_some(),
        };
        let trace = self.trace.as_deref().map(|path| trace::read(path, hints)).transpose()?;
        let (mut rows, fleet, mut caveats) =
            trace.map(|Trace { rows, fleet, caveats }| (rows, fleet, caveats)).unwrap_or_default();
        for caveat in &mut caveats {
            caveat.insert_str(0, "in the trace, ");
        }

        let recorded = fleet.as_ref().map_or(&[][..], |fleet| &fleet.workers);
        let seats = fleet.as_ref().map_or(&[][..], |fleet| &fleet.seats);
        let fit = if self.fleet.fit { Some(fit::fit(&rows, recorded, self.fleet.first_engine())?) } else { None };
        if let Some(fit) = &fit {
            caveats.extend(fit.caveats.clone());
        }
        let configured = match &config {
            Some(config) => config.worker_specs(&config.worker_defaults()?)?,
            None => Vec::new(),
        };
        let mut setup = Setup {
            streamed: !self.no_stream,
            seed: self.seed,
            agents: self.agents.map(|count| count as usize),
            max_pause_ms: self.max_pause_secs.map(|seconds| seconds * 1e3),
            ..self.fleet.setup(&configured, fleet.as_ref(), fit.as_ref(), &mut caveats)?
        };
        if configured.is_empty() && self.fleet.workers.is_none() {
            setup.follow(seats, &rows, self.load);
        }
        if self.agents.is_some() {
            setup = setup.steady();
            let longest_ms = rows.iter().filter_map(|row| row.pause_ms).fold(0.0, f64::max);
            if self.max_pause_secs.is_none() && longest_ms > LONG_PAUSE_MS {
                let minutes = longest_ms / 60e3;
                caveats.push(format!("an agent pauses for up to {minutes:.0} minutes, which lowers the turns a minute; --max-pause-secs cuts that"));
            }
        }

        let is_as_recorded = self.load == 1.0 && self.agents.is_none() && setup.workers == seats.len();
        let measured = Figures::of(rows.iter().zip(&figures::measured(&rows)));
        if measured.is_some() && fit.is_none() {
            caveats.push("the engines' speeds are partly guesses; --fit derives them from the recording".to_owned());
        }
        let source = if let Some(path) = &self.trace {
            for row in &mut rows {
                row.at_ms /= self.load;
            }
            format!("trace {}", path.display())
        } else {
            let requests = hints.requests.unwrap_or(REQUESTS_PER_WORKER * setup.workers);
            rows = self.workload.rows(requests, setup.workers, self.load, self.seed);
            format!("workload {}", self.workload.to_possible_value().unwrap_or_default().get_name())
        };
        let contenders = self.contenders(config.as_ref(), wants_all, &mut caveats)?;

        Ok(Scenario {
            traffic: Traffic {
                source,
                load: self.load,
                made_for_workers: self.trace.is_none().then_some(setup.workers),
                requests: rows.len(),
                duration_ms: rows.last().map_or(0.0, |row| row.at_ms),
                recorded_with: fleet.map(|fleet| fleet.policy),
                caveats,
            },
            measured: measured.filter(|_| is_as_recorded),
            questions: Questions { objective: self.objective, slo: self.slo.clone(), group_by: None, runs: 1 },
            rows,
            setup,
            fit,
            contenders,
        })
    }

    fn contenders(
        &self,
        config: Option<&Options>,
        wants_all: bool,
        caveats: &mut Vec<String>,
    ) -> Result<Vec<Contender>> {
        let runtime = self.sandbox.runtime()?;
        let specs = config.map(Options::policy_specs).transpose()?.unwrap_or_default();
        // Each rule is started once here, so that a bad setting is refused before any policy has run.
        let checked = |kind, source: &PolicySource, settings: &GivenSettings| -> Result<Arc<Deployment>> {
            let deployment = open(&runtime, kind, source, settings.read()?)?;
            deployment.start(&Clock::stopped(), self.seed).map_err(anyhow::Error::from_boxed)?;
            Ok(deployment)
        };
        let other = |spec: &PolicySpec| {
            let deployment = checked(spec.kind, &spec.source, &spec.settings).with_context(|| spec.describe())?;
            Ok((spec.scope.clone(), deployment.renamed(&spec.name)))
        };
        let others: Vec<(Scope, _)> = specs.iter().skip(1).chain(&self.filters.0).map(other).collect::<Result<_>>()?;

        let mut settings = config.map(|config| settings::routing(config)).transpose()?.unwrap_or_default();
        if !settings.engine_metrics.is_empty() {
            caveats.push("the modelled engines have none of the metrics that engine_metric names".to_owned());
        }
        let aliases = config.map(Options::aliases).transpose()?.unwrap_or_default();
        let limits = Some(limits(&runtime)?);
        if let Some(limit) = self.max_hold_secs {
            settings.max_hold = limit.into();
        }
        let when = self.session_admission.or(config.map(|config| config.sessions.session_admission));
        let admission = admission(&runtime, when.unwrap_or(SessionAdmission::Auto))?;
        let mut tenants = HashMap::new();
        for entry in config.map(Options::tenant_entries).transpose()?.unwrap_or_default() {
            let tenant = Tenant::with_separation(&entry.name, false);
            tenant.amend(entry.terms);
            tenants.insert(entry.name, (tenant, entry.priority));
        }

        let entries = match (&self.lineup.0[..], specs.first()) {
            ([], Some(spec)) => vec![Entry { source: spec.source.clone(), settings: spec.settings.clone() }],
            ([], None) if wants_all => {
                let names = builtins::POLICIES.iter().map(|builtin| builtin.name).filter(|name| *name != builtins::CEL);
                names.map(|name| Entry::new(PolicySource::Builtin(name))).collect()
            }
            ([], None) => vec![Entry::new(PolicySource::Builtin(builtins::DEFAULT_POLICY))],
            (named, _) => named.to_vec(),
        };
        for spec in specs.iter().skip(1).filter(|spec| spec.kind == Kind::Policy) {
            caveats.push(format!("{} keeps its own policy, {}, in every row", spec.scope, spec.name));
        }
        let contender = |entry: Entry| {
            let label = entry.label();
            let policy =
                checked(Kind::Policy, &entry.source, &entry.settings).with_context(|| format!("the policy {label}"))?;
            let routing = Routing {
                settings: settings.clone(),
                policy,
                others: others.clone(),
                admission: admission.clone(),
                limits: limits.clone(),
                aliases: Arc::clone(&aliases),
                tenants: tenants.clone(),
            };
            Ok(Contender { label, routing })
        };
        entries.into_iter().map(contender).collect()
    }
}
