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
        let (recorded, seats) = history.map(|history| (&history.workers[..], &history.seats[..])).unwrap_or_default();
        let mut pools = configured
            .iter()
            .map(|it| it.pool)
            .chain(recorded.iter().filter(|_| configured.is_empty()).map(|it| it.pool));
        ensure!(
            pools.all(|it| it == Pool::Regular),
            "the fleet has prefill and decode workers, which the simulator cannot model"
        );
        let described = |url: String, weight, labels, models: &[String]| {
            let seen = recorded.iter().find(|it| it.url == url);
            let default = EngineModel::default();
            let learned = EngineModel {
                prefill_rate: seen
                    .and_then(|it| it.prefill_rate)
                    .filter(|it| *it >= 1e-3)
                    .unwrap_or(default.prefill_rate),
                cache_tokens: seen.and_then(|it| it.kv_capacity.or(it.cache_tokens)).unwrap_or(default.cache_tokens),
                ..default
            };
            let engine = fit.map_or(learned, |fit| fit.engines.get(&url).copied().unwrap_or(fit.typical));
            let models = seen.filter(|_| models.is_empty()).map_or(models, |it| &it.models).to_vec();
            let reports_capacity = seen.is_none_or(|it| it.kv_capacity.is_some());
            Worker { url: Some(url), weight, labels, models, engine, reports_capacity, absences: Vec::new() }
        };
        let mut known: Vec<_> =
            configured.iter().map(|it| described(it.name(), it.weight, it.labels.clone(), &it.models)).collect();
        if known.is_empty() {
            known.extend(
                seats
                    .iter()
                    .map(|seat| &seat.worker)
                    .map(|it| described(it.url.clone(), it.weight, it.labels.clone(), &it.models)),
            );
        }
        if known.is_empty() {
            let fitted = fit.into_iter().flat_map(|fit| fit.engines.keys());
            known.extend(fitted.map(|url| described(url.clone(), 1.0, Default::default(), &[])));
        }
        let workers =
            self.workers.map_or(if known.is_empty() { DEFAULT_WORKERS } else { known.len() }, |count| count as usize);
        known.extend(known.is_empty().then(|| Worker::plain(EngineModel::default())));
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
                url: like.url.clone().filter(|_| at < known.len()),
                engine: self.engine(at, like.engine),
                ..like.clone()
            }
        };
        let fleet: Vec<_> = (0..kinds).map(worker).collect();
        if fleet.iter().any(|it| it.weight != fleet[0].weight) && fleet.iter().all(|it| it.engine == fleet[0].engine) {
            caveats.push(
                "the workers differ in weight, but their engines are alike; give --fit, or a list to --prefill-rate"
                    .to_owned(),
            );
        }
        Ok(Setup::new(workers, fleet))
    }
}
