//! The modelled workers. Each figure comes from a flag, or else from `--fit`, or else from what a recording learned.

use std::ops::RangeInclusive;

use anyhow::ensure;
use clap::{Args, value_parser};
use pointsman_core::fleet::{MAX_WORKERS, Pool, WorkerSpec};
use pointsman_sim::fit::Fit;
use pointsman_sim::trace::History;
use pointsman_sim::{EngineModel, Setup, Worker};

const DEFAULT_WORKERS: usize = 8;

#[derive(Args)]
#[command(next_help_heading = "Modelled engines; a list of values is dealt out among them in turn")]
pub struct FleetOptions {
    /// How many there are [default: those of --config or of the recording, or else 8]
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_WORKERS as i64), value_name = "N")]
    pub workers: Option<u32>,
    /// Derive them from the times in the recording
    #[arg(long, requires = "trace")]
    pub fit: bool,
    /// The KV memory of each, for running requests and cached prompts; 0 for no prefix caching [default: 1024000]
    #[arg(long, value_delimiter = ',', value_name = "N")]
    cache_tokens: Vec<u64>,
    /// Prompt tokens that each computes in a second [default: 8000]
    #[arg(long, value_delimiter = ',', value_parser = within(1.0..=1e9), value_name = "N")]
    prefill_rate: Vec<f64>,
    /// The time of a step with an empty batch, and so the least time per output token [default: 15]
    #[arg(long, value_delimiter = ',', value_parser = within(0.01..=1e4), value_name = "MS")]
    step_ms: Vec<f64>,
    /// Prompt tokens in one step [default: 2048]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(16..), value_name = "N")]
    chunk_tokens: Vec<u32>,
    /// Requests that each runs at once [default: 256]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..), value_name = "N")]
    max_batch: Vec<u32>,
}

pub fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

/// The value for worker number `at`, when a flag's values are dealt out in turn.
fn dealt<T: Copy>(values: &[T], at: usize) -> Option<T> {
    values.get(at % values.len().max(1)).copied()
}

impl FleetOptions {
    fn engine(&self, at: usize, base: EngineModel) -> EngineModel {
        EngineModel {
            cache_tokens: dealt(&self.cache_tokens, at).unwrap_or(base.cache_tokens),
            prefill_rate: dealt(&self.prefill_rate, at).unwrap_or(base.prefill_rate),
            step_ms: dealt(&self.step_ms, at).unwrap_or(base.step_ms),
            chunk_tokens: dealt(&self.chunk_tokens, at).unwrap_or(base.chunk_tokens),
            max_batch: dealt(&self.max_batch, at).unwrap_or(base.max_batch),
            ..base
        }
    }

    /// What a fit starts from.
    pub fn first_engine(&self) -> EngineModel {
        self.engine(0, EngineModel::default())
    }

    pub fn setup(
        &self,
        configured: &[WorkerSpec],
        history: Option<&History>,
        fit: Option<&Fit>,
        caveats: &mut Vec<String>,
    ) -> anyhow::Result<Setup> {
        let mut known = known_workers(configured, history, fit)?;
        let workers = match self.workers {
            Some(count) => count as usize,
            None if known.is_empty() => DEFAULT_WORKERS,
            None => known.len(),
        };
        if known.is_empty() {
            known.push(Worker::plain(EngineModel::default()));
        }

        // After so many workers, the known ones and every flag's list repeat together.
        let lists = [
            self.cache_tokens.len(),
            self.prefill_rate.len(),
            self.step_ms.len(),
            self.chunk_tokens.len(),
            self.max_batch.len(),
        ];
        let kinds =
            lists.into_iter().fold(known.len(), |kinds, length| kinds.saturating_mul(length.max(1))).min(MAX_WORKERS);
        let worker = |at: usize| {
            let like = &known[at % known.len()];
            Worker {
                url: if at < known.len() { like.url.clone() } else { None },
                engine: self.engine(at, like.engine),
                ..like.clone()
            }
        };
        let fleet: Vec<_> = (0..kinds).map(worker).collect();

        let weights_differ = fleet.iter().any(|worker| worker.weight != fleet[0].weight);
        if weights_differ && fleet.iter().all(|worker| worker.engine == fleet[0].engine) {
            caveats.push(
                "the workers differ in weight, but their engines are alike; give --fit, or a list to --prefill-rate"
                    .to_owned(),
            );
        }
        Ok(Setup::new(workers, fleet))
    }
}

/// The workers of the config file, or else of the recording, or else of the fit.
fn known_workers(
    configured: &[WorkerSpec],
    history: Option<&History>,
    fit: Option<&Fit>,
) -> anyhow::Result<Vec<Worker>> {
    let recorded = history.map_or(&[][..], |history| &history.workers);
    let seats = history.map_or(&[][..], |history| &history.seats);
    let is_regular = if configured.is_empty() {
        recorded.iter().all(|worker| worker.pool == Pool::Regular)
    } else {
        configured.iter().all(|spec| spec.pool == Pool::Regular)
    };
    ensure!(is_regular, "the fleet has prefill and decode workers, which the simulator cannot model");

    let described = |url: String, weight, labels, models: &[String]| {
        let seen = recorded.iter().find(|worker| worker.url == url);
        let mut learned = EngineModel::default();
        let mut models = models.to_vec();
        if let Some(seen) = seen {
            learned.prefill_rate = seen.prefill_rate.filter(|rate| *rate >= 1e-3).unwrap_or(learned.prefill_rate);
            learned.cache_tokens = seen.kv_capacity.or(seen.cache_tokens).unwrap_or(learned.cache_tokens);
            if models.is_empty() {
                models.clone_from(&seen.models);
            }
        }
        let engine = fit.map_or(learned, |fit| fit.engines.get(&url).copied().unwrap_or(fit.typical));
        let reports_capacity = seen.is_none_or(|seen| seen.kv_capacity.is_some());
        Worker { url: Some(url), weight, labels, models, engine, reports_capacity, absences: Vec::new() }
    };

    Ok(if !configured.is_empty() {
        configured.iter().map(|spec| described(spec.name(), spec.weight, spec.labels.clone(), &spec.models)).collect()
    } else if !seats.is_empty() {
        let seated = seats.iter().map(|seat| &seat.worker);
        seated
            .map(|worker| described(worker.url.clone(), worker.weight, worker.labels.clone(), &worker.models))
            .collect()
    } else if let Some(fit) = fit {
        fit.engines.keys().map(|url| described(url.clone(), 1.0, Default::default(), &[])).collect()
    } else {
        Vec::new()
    })
}
