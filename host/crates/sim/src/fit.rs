//! Derives each worker's engine model from what a recording measured.
//!
//! Each worker's requests are played through the model at the times when they were really sent, with no policy.

#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use pointsman_protocol::text::counted;
use rayon::prelude::*;
use serde::Serialize;

use crate::engine::EngineModel;
use crate::figures::{Figures, measured};
use crate::trace::{Measured, Row, recorded};
pub use worker::Shown;
use worker::{Pace, Sent, Timing, is_clearly_less};

/// A worker with fewer requests gets the model of the busiest.
const LEAST_REQUESTS: usize = 8;
/// With fewer on the busiest worker, the fit is a rough one.
const ENOUGH_REQUESTS: usize = 100;
/// Below this, an engine's fixed costs cannot be told from its prefill rate.
const LEAST_PREFILL_TOKENS: u32 = 256;
/// A mean that is off by more than this share is no fit to rely on.
const MOST_OFF: f64 = 0.25;
/// Only the busiest so many are fitted.
const MAX_WORKERS: usize = 64;

#[derive(Serialize)]
pub struct Fit {
    pub engines: BTreeMap<String, EngineModel>,
    /// By worker: which of these figures come from the recording. The others are as they were given.
    pub shown: BTreeMap<String, Shown>,
    /// For a worker that the recording says too little of.
    pub typical: EngineModel,
    pub measured: Figures,
    /// The model's figures, with each request on the worker that it really went to.
    pub simulated: Figures,
    /// What the reader should know before trusting the fit.
    #[serde(skip)]
    pub caveats: Vec<String>,
}

struct Fitted<'a> {
    url: &'a str,
    model: EngineModel,
    shown: Shown,
    timing: Timing<'a>,
}

/// `described` are the workers as the recording has them.
pub fn fit(rows: &[Row], described: &[recorded::Worker], base: EngineModel) -> anyhow::Result<Fit> {
    let mut by_worker = BTreeMap::<&str, Vec<(&Row, &Measured)>>::new();
    for (row, measured) in rows.iter().filter_map(|row| Some((row, row.details().measured.as_ref()?))) {
        by_worker.entry(&measured.worker).or_default().push((row, measured));
    }
    let mut workers: Vec<_> = by_worker.into_iter().map(|(url, rows)| (url, Sent::new(rows))).collect();
    workers.sort_by_key(|(_, sent)| std::cmp::Reverse(sent.rows.len()));
    let (_, busiest) = workers.first().context("--fit needs measured times, which --record-trace writes")?;
    let most_requests = busiest.rows.len();
    ensure!(
        most_requests >= LEAST_REQUESTS,
        "the recording is too short for --fit: its busiest worker has {}, and a fit needs at least {LEAST_REQUESTS}",
        counted(most_requests, "request")
    );

    let known = workers.par_iter().take(MAX_WORKERS).filter(|(_, sent)| sent.rows.len() >= LEAST_REQUESTS);
    let reported = |url: &str| described.iter().find(|worker| worker.url == url)?.kv_capacity;
    let fitted = known.map(|(url, sent)| fit_worker(url, sent, base, reported(url)));
    let mut fitted: Vec<_> = fitted.collect::<anyhow::Result<_>>()?;
    share_speeds(&mut fitted);

    let engines: BTreeMap<_, _> = fitted.iter().map(|worker| (worker.url.to_owned(), worker.model)).collect();
    let typical = fitted[0].model;
    let outcomes: Vec<_> =
        workers.iter().flat_map(|(url, sent)| sent.play(*engines.get(*url).unwrap_or(&typical), None)).collect();
    let simulated = Figures::of(workers.iter().flat_map(|(_, sent)| &sent.rows).zip(&outcomes));
    let measured = Figures::of(rows.iter().zip(&measured(rows)));
    let (measured, simulated) = measured.zip(simulated).context("nothing was served")?;

    let mut caveats = gaps(&fitted, most_requests);
    caveats.extend(misfit(&measured, &simulated).or_else(|| misfit_when_idle(&fitted)));
    let shown = fitted.iter().map(|worker| (worker.url.to_owned(), worker.shown)).collect();
    Ok(Fit { engines, shown, typical, measured, simulated, caveats })
}

fn fit_worker<'a>(
    url: &'a str,
    sent: &'a Sent,
    base: EngineModel,
    reported: Option<u64>,
) -> anyhow::Result<Fitted<'a>> {
    let (with_cache, cache_tokens) = sent.cache(base, reported);
    let timing = sent.timing(with_cache);
    let (model, shown) = timing.speeds(with_cache)?;
    Ok(Fitted { url, model, shown: Shown { cache_tokens, ..shown }, timing })
}

/// The speeds that one or more workers share.
struct Speeds {
    model: EngineModel,
    shown: Shown,
    pace: Pace,
}

/// A worker gets the speeds of a busier one unless its own explain its times clearly better. Equal engines would
/// otherwise differ by the noise, and a policy would be judged on how it copes with that.
fn share_speeds(fitted: &mut [Fitted]) {
    let mut kinds = Vec::<Speeds>::new();
    for Fitted { model, shown, timing, .. } in fitted {
        let own_error = timing.error(*model);
        let pace = timing.pace();
        // Where the model suits an engine badly, each load has its own best speeds. The times still show it as equal.
        let is_like = |kind: &&Speeds| {
            let has_same_pace = pace.is_like(kind.pace) && !shown.max_batch && !kind.shown.max_batch;
            has_same_pace || !is_clearly_less(own_error, timing.error(kind.model))
        };
        match kinds.iter().find(is_like) {
            Some(kind) => {
                *model = EngineModel {
                    cache_tokens: model.cache_tokens,
                    extra_hit_tokens: model.extra_hit_tokens,
                    ..kind.model
                };
                *shown = Shown { cache_tokens: shown.cache_tokens, ..kind.shown };
            }
            None => kinds.push(Speeds { model: *model, shown: *shown, pace }),
        }
    }
}

/// What the recording is too short or too light to show.
fn gaps(fitted: &[Fitted], most_requests: usize) -> Vec<String> {
    let mut all = Vec::new();
    if most_requests < ENOUGH_REQUESTS {
        all.push(format!(
            "the recording is too short for more than a rough fit: its busiest worker has {most_requests} requests; record at least {ENOUGH_REQUESTS} for each"
        ));
    }
    if fitted.iter().all(|worker| !worker.shown.max_batch) {
        let at_once = counted(fitted.iter().map(|worker| worker.timing.most_at_once()).max().unwrap_or(1), "request");
        all.push(format!(
            "no worker had more than {at_once} at once, and none showed a limit on its batch; for a heavier load, give --max-batch"
        ));
    }
    let longest = fitted.iter().map(|worker| worker.timing.longest_prefill()).max().unwrap_or(0);
    if longest < LEAST_PREFILL_TOKENS {
        let tokens = counted(longest, "uncached token");
        all.push(format!("no prompt had more than {tokens}, so the prefill rate holds only for prompts as short"));
    }
    all
}

fn misfit(measured: &Figures, simulated: &Figures) -> Option<String> {
    let means = [
        ("time to first token", simulated.ttft_ms.mean / measured.ttft_ms.mean),
        ("total time", simulated.total_ms.mean / measured.total_ms.mean),
    ];
    let (name, ratio) = means.into_iter().find(|(_, ratio)| (ratio - 1.0).abs() > MOST_OFF)?;
    Some(format!(
        "the fit is poor: the model's mean {name} is {ratio:.2} times the measured one, so do not rely on its times"
    ))
}

/// The model can match the mean times with short steps that prompts hold up, when the engine has long ones that they do not.
fn misfit_when_idle(fitted: &[Fitted]) -> Option<String> {
    let mut steps = fitted
        .iter()
        .filter_map(|worker| Some((worker.timing.pace().step_ms?, worker.timing.modelled_step_ms(worker.model)?)));
    let (measured, modelled) = steps.find(|(measured, modelled)| (modelled / measured - 1.0).abs() > MOST_OFF)?;
    Some(format!(
        "the fit holds only at the recorded load: the quickest replies took {measured:.1} ms a token, and take {modelled:.1} ms in the model, so do not rely on its times for another load or fleet"
    ))
}
