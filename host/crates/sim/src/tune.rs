//! Searches the settings of a policy or its filters on the first part of some traffic, and checks them on the rest.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Kind};
use pointsman_core::types::Clock;
use serde_json::Value;

use crate::compare::{Comparison, Contender, Questions, compare};
use crate::ranking::{Judge, Ranking};
use crate::run::run;
use crate::search::{Budget, between, minimize};
use crate::setup::{Routing, Setup};
use crate::trace::{Row, order};

const FORM: &str = "expected KEY=LOW..HIGH, or KEY=A,B,C";
const TUNED_SHARE: f64 = 0.6;
/// A smaller share is no reason to change a setting.
const LEAST_GAIN: f64 = 0.01;
const LEAST_REQUESTS: usize = 20;
/// Whole bounds that are closer than this stand for fractions too, if the setting takes those.
const NARROW: f64 = 20.0;
/// A range whose ends differ by this factor is searched by doublings.
const WIDE: f64 = 8.0;

/// One `--vary`.
#[derive(Clone)]
pub struct Vary {
    pub key: String,
    values: Values,
}

#[derive(Clone)]
enum Values {
    Range { low: f64, high: f64, is_whole: bool },
    Choice(Vec<Value>),
}

/// A setting, and whose it is.
pub struct TunedSetting {
    vary: Vary,
    /// A filter's position among the routing's others. None for the policy.
    pub owner: Option<usize>,
    /// The setting's key, without a filter's name in front.
    pub name: String,
}

pub struct Tuning {
    /// One for each tuned setting.
    pub values: Vec<Value>,
    pub tuned: Routing,
    /// How many requests were tuned on, and how many were kept for validation.
    pub split: [usize; 2],
    /// The baseline first.
    pub validation: Comparison,
}

impl Tuning {
    /// Whether the tuned settings are ahead of the baseline by more than the noise, and by enough to matter.
    pub fn is_better(&self) -> bool {
        let Ranking { order, is_clear, .. } = &self.validation.ranking;
        *is_clear && order[0].position == 1 && order[1].behind >= LEAST_GAIN
    }
}

impl FromStr for Vary {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, values) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or(FORM)?;
        let values = match values.split_once("..") {
            Some((low, high)) => {
                let is_whole = !low.contains('.') && !high.contains('.');
                let [low, high] = [low, high].map(|end| end.trim().parse::<f64>().ok().filter(|end| end.abs() < 1e15));
                let (low, high) =
                    low.zip(high).filter(|(low, high)| low < high).ok_or("expected LOW..HIGH, two numbers in order")?;
                Values::Range { low, high, is_whole: is_whole && low.fract() == 0.0 && high.fract() == 0.0 }
            }
            None if values.contains(',') => Values::Choice(
                values
                    .split(',')
                    .map(|text| serde_json::from_str(text).unwrap_or_else(|_| text.trim().into()))
                    .collect(),
            ),
            None => return Err(FORM),
        };
        Ok(Self { key: key.trim().to_owned(), values })
    }
}

impl Values {
    /// `share` is from 0 to 1.
    fn at(&self, share: f64) -> Value {
        match *self {
            Self::Choice(ref all) => all[((share * all.len() as f64) as usize).min(all.len() - 1)].clone(),
            Self::Range { low, high, is_whole } => {
                let value = if low > 0.0 && high / low >= WIDE {
                    between(low, high, share)
                } else {
                    low + (high - low) * share
                };
                let short = format!("{value:.2e}").parse().unwrap_or(value).clamp(low, high);
                if is_whole { (value.round() as i64).into() } else { short.into() }
            }
        }
    }
}

impl TunedSetting {
    /// `FILTER.KEY` is that filter's. A bare key is the policy's, or else that of the first filter that takes it.
    pub fn new(mut vary: Vary, routing: &Routing) -> anyhow::Result<Self> {
        let mut all = vec![(None, &routing.policy)];
        for (at, (_, other)) in routing.others.iter().enumerate() {
            if other.program.kind() == Kind::Filter {
                all.push((Some(at), other));
            }
        }
        let is_known = |name: &str| all.iter().any(|(_, deployment)| *deployment.name == *name);
        let named = vary.key.split_once(['.', ':']).filter(|(name, _)| is_known(name));
        let setting = named.map_or(&*vary.key, |(_, key)| key).to_owned();

        let takes = |deployment: &Deployment, value| {
            with_setting(deployment, &setting, value)?.start(&Clock::stopped(), 0).map(drop)
        };
        let mut refusal = None;
        for (owner, deployment) in all {
            if named.is_some_and(|(name, _)| *deployment.name != *name) {
                continue;
            }
            if let Err(cause) = [0.0, 1.0].into_iter().try_for_each(|end| takes(deployment, vary.values.at(end))) {
                refusal.get_or_insert_with(|| format!("{}: {cause}", deployment.name));
                continue;
            }
            if let Values::Range { low, high, is_whole } = &mut vary.values {
                *is_whole &= *high - *low >= NARROW || takes(deployment, (*low + 0.5).into()).is_err();
            }
            return Ok(Self { vary, owner, name: setting });
        }
        bail!("--vary {}: {}", vary.key, refusal.unwrap_or_default())
    }

    pub fn key(&self) -> &str {
        &self.vary.key
    }
}

/// `data.weight` is a member of the setting `data`, if there is such a setting. That member must exist.
fn with_setting(deployment: &Deployment, key: &str, value: Value) -> anyhow::Result<Arc<Deployment>> {
    let mut settings = deployment.settings.whole();
    if !settings.contains_key(key)
        && let Some((name, path)) = key.split_once('.')
        && let Some(outer) = settings.get_mut(name)
    {
        let member = outer.pointer_mut(&format!("/{}", path.replace('.', "/")));
        *member.with_context(|| format!("its settings have no {key}"))? = value;
    } else {
        settings.insert(key.to_owned(), value);
    }
    Ok(deployment.with_settings(settings.into()))
}

/// The routing with each setting at its value.
fn with_values(routing: &Routing, varied: &[TunedSetting], values: &[Value]) -> anyhow::Result<Routing> {
    let mut routing = routing.clone();
    for (setting, value) in varied.iter().zip(values) {
        let owner = setting.owner.map_or(&mut routing.policy, |at| &mut routing.others[at].1);
        *owner = with_setting(owner, &setting.name, value.clone())?;
    }
    Ok(routing)
}

/// `progress` is called after each of the `trials`.
pub fn tune(
    setup: &Setup,
    rows: &[Row],
    routing: &Routing,
    varied: &[TunedSetting],
    questions: &Questions,
    trials: usize,
    progress: &(dyn Fn() + Sync),
) -> anyhow::Result<Tuning> {
    ensure!(rows.len() >= LEAST_REQUESTS, "tuning needs at least {LEAST_REQUESTS} requests");
    // Both parts must meet the same fleet.
    let setup = &setup.steady();
    let (first, rest) = rows.split_at((rows.len() as f64 * TUNED_SHARE) as usize);
    let baseline = run(setup, first, routing, 0, &|| {})?;
    let all = Vec::from_iter(0..first.len());
    let judge = Judge::new(questions.objective, &questions.slo, baseline.outcomes.iter());

    let values_at = |point: &[f64]| {
        varied.iter().zip(point).map(|(setting, share)| setting.vary.values.at(*share)).collect::<Vec<_>>()
    };
    // Settings that the policy refuses together, or with which it faults, are no candidates.
    let cost_of = |values: &[Value]| match with_values(routing, varied, values)
        .and_then(|routing| run(setup, first, &routing, 0, &|| {}))
    {
        Ok(run) if run.status.faults == 0 => judge.cost(&run.outcomes, &all),
        _ => f64::INFINITY,
    };
    let known = Mutex::new(HashMap::new());
    let cost = |point: &[f64]| {
        let values = values_at(point);
        let earlier = known.lock().get(&values).copied();
        let cost = earlier.unwrap_or_else(|| cost_of(&values));
        known.lock().insert(values, cost);
        progress();
        cost
    };
    let batch = rayon::current_num_threads().min(trials.div_ceil(6));
    let best = minimize(varied.len(), Budget { trials, batch }, setup.seed, cost)?;
    ensure!(best.cost < f64::MAX, "the policy faults with every setting that was tried");
    let values = values_at(&best.point);
    let tuned = with_values(routing, varied, &values)?;

    let mut rest = rest.to_vec();
    order(&mut rest);
    let contenders = [
        Contender { label: "baseline".to_owned(), routing: routing.clone() },
        Contender { label: "tuned".to_owned(), routing: tuned.clone() },
    ];
    let validation = compare(setup, &rest, &contenders, questions, &|| {})?;
    Ok(Tuning { values, tuned, split: [first.len(), rest.len()], validation })
}
