//! A policy that does what a test tells it to. `../build` makes the `.wasm` files that the tests load.
//!
//! A script is steps joined by `;`, such as `burn 5; route 1`. The first step that decides ends it, and
//! a script that decides nothing routes to the fewest requests in flight. The settings are:
//!
//! - `select`: the script for a request that has no `x-script` header.
//! - `configure`, `finished`: scripts for those calls, of the steps in [`act`].
//! - `text`: the branch, message or annotation name of the steps that need one.

mod effects;
#[cfg(feature = "filter")]
mod filter;
mod report;
#[cfg(feature = "wasi")]
mod wasi;

use std::cell::RefCell;
use std::hint::black_box;
use std::str::FromStr;

use exports::pointsman::routing::observer;
#[cfg(not(feature = "filter"))]
use exports::pointsman::routing::policy::{Choice, Decision, Guest, Refusal};
#[cfg(feature = "filter")]
use filter::{Choice, Decision, Guest, Refusal};
use pointsman::routing::host::{self, Level, Outcome, Request, Workers};
use serde_json::{Value, json};

#[cfg(not(feature = "filter"))]
wit_bindgen::generate!({ path: "../../wit", world: "learning-policy" });
#[cfg(feature = "filter")]
wit_bindgen::generate!({ path: "../../wit", world: "learning-filter" });

const SCRIPT_HEADER: &str = if cfg!(feature = "filter") { "x-filter-script" } else { "x-script" };

/// Outcomes kept between two `recall` steps.
const MAX_OUTCOMES: usize = 64;

#[derive(Default)]
struct State {
    settings: Value,
    calls: u64,
    holds: u64,
    finished: u64,
    outcomes: Vec<Value>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

struct Step<'a>(Vec<&'a str>);

impl Step<'_> {
    fn number<T: FromStr>(&self, position: usize) -> T {
        self.0[position].parse().ok().expect("a number")
    }
}

fn steps(script: &str) -> impl Iterator<Item = Step<'_>> {
    script.split(';').map(|step| Step(step.split_whitespace().collect())).filter(|step| !step.0.is_empty())
}

/// The steps that need no request.
fn act(step: &Step, text: &mut String) {
    match step.0[0] {
        "panic" => panic!("{text}"),
        "loop" => loop {
            black_box(());
        },
        "burn" => burn(step.number(1)),
        "allocate" => drop(black_box(Vec::<u8>::with_capacity(step.number::<usize>(1) << 20))),
        "hog" => loop {
            std::mem::forget(black_box(Vec::<u8>::with_capacity(8 << 20)));
        },
        "recurse" => _ = recurse(0),
        "declare" => host::declare(step.0[1]),
        "gauge" => host::set_metric(step.0[1], &[], step.number(2)),
        "repeat" => *text = text.repeat(step.number(1)),
        "prefix" => text.insert_str(0, step.0[1]),
        "log" => (0..step.number(1)).for_each(|_: u32| host::log(Level::Info, text)),
        #[cfg(feature = "wasi")]
        _ => wasi::act(step, text),
        #[cfg(not(feature = "wasi"))]
        unknown => panic!("there is no step {unknown}"),
    }
}

/// Uses this much CPU. A jump of the clock means that the thread was not running, and does not count.
fn burn(mut ms: f64) {
    let mut last = host::now_ms();
    while ms > 0.0 {
        let now = host::now_ms();
        ms -= (now - last).min(0.05);
        last = now;
    }
}

/// Takes no address of a local, so it is the call stack that runs out and not the one in linear memory.
#[inline(never)]
fn recurse(depth: u32) -> u32 {
    if depth == u32::MAX { 0 } else { recurse(depth + 1).rotate_left(1) ^ depth }
}

fn reject(status: u16, message: String, retry_after_ms: Option<f64>) -> Result<Decision, String> {
    Ok(Decision::Reject(Refusal { status, message, retry_after_ms }))
}

impl State {
    fn setting(&self, name: &str) -> Option<String> {
        self.settings[name].as_str().map(str::to_owned)
    }

    fn text(&self) -> String {
        self.setting("text").unwrap_or_else(|| "scripted".to_owned())
    }

    fn run(&self, call: &str) {
        let mut text = self.text();
        steps(&self.setting(call).unwrap_or_default()).for_each(|step| act(&step, &mut text));
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Result<Decision, String> {
        self.calls += 1;
        let script = request.header(SCRIPT_HEADER).or_else(|| self.setting("select")).unwrap_or_default();
        let (mut text, in_flight) = (self.text(), workers.in_flight());
        for step in steps(&script) {
            match step.0[0] {
                "route" => return Ok(Decision::Route(Choice { index: step.number(1), branch: text })),
                "reject" => return reject(step.number(1), text, step.0.get(2).map(|_| step.number(2))),
                "skip" => return Ok(Decision::Skip),
                "error" => return Err(text),
                // `hold NUMBER`, or `hold NUMBER LIMIT` to do so only while that many are in flight.
                "hold" if step.0.len() == 2 || in_flight.iter().sum::<f64>() >= step.number(2) => {
                    self.holds += 1;
                    return Ok(Decision::Hold(step.number(1)));
                }
                "wait" if request.held_ms() < step.number(1) => return Ok(Decision::Hold(0.0)),
                "hold" | "wait" => {}
                "newest-first" => return Ok(Decision::Hold(-(request.ticket() as f64))),
                // `annotate VALUE COUNT`
                "annotate" => workers.annotate(&text, &vec![step.number(1); step.number(2)]),
                "names" => (0..step.number(1)).for_each(|name: u32| workers.annotate(&name.to_string(), &in_flight)),
                "report" => return reject(418, report::view(request, workers, &step.0[1..]).to_string(), None),
                "recall" => return reject(418, self.recall().to_string(), None),
                _ => match effects::act(&step, request, workers) {
                    Some(Some(decision)) => return Ok(decision),
                    Some(None) => {}
                    None => act(&step, &mut text),
                },
            }
        }
        let least = (0..in_flight.len()).min_by(|&a, &b| in_flight[a].total_cmp(&in_flight[b]));
        Ok(Decision::Route(Choice { index: least.unwrap_or_default() as u32, branch: text }))
    }

    /// Each outcome is given once, and few at a time, since a refusal's message is short.
    fn recall(&mut self) -> Value {
        let outcomes: Vec<_> = self.outcomes.drain(..self.outcomes.len().min(6)).collect();
        json!({"calls": self.calls, "holds": self.holds, "finished": self.finished, "outcomes": outcomes})
    }
}

struct Scripted;

impl Guest for Scripted {
    fn configure(settings: String) -> Result<(), String> {
        std::panic::set_hook(Box::new(|panic| host::log(Level::Error, &panic.to_string())));
        let settings: Value = serde_json::from_str(&settings).map_err(|cause| cause.to_string())?;
        let mut names = settings.as_object().ok_or("the settings are not an object")?.keys();
        if let Some(name) = names.find(|name| !["select", "configure", "finished", "text"].contains(&name.as_str())) {
            return Err(format!("there is no setting {name}"));
        }
        STATE.with_borrow_mut(|state| {
            state.settings = settings;
            state.run("configure");
        });
        Ok(())
    }

    fn select(request: &Request, workers: &Workers) -> Result<Decision, String> {
        STATE.with_borrow_mut(|state| state.select(request, workers))
    }
}

impl observer::Guest for Scripted {
    fn finished(outcome: &Outcome) {
        STATE.with_borrow_mut(|state| {
            state.finished += 1;
            if state.outcomes.len() < MAX_OUTCOMES {
                state.outcomes.push(report::outcome(outcome));
            }
            state.run("finished");
        });
    }
}

export!(Scripted);
