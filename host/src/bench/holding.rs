//! What a long queue of held requests costs the others.

use std::sync::Arc;
use std::time::Instant;

use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::request::Request;
use pointsman_core::request::tenants::{Caller, Tenant};
use pointsman_protocol::prompt::Route;
use pointsman_wasm::{Limits, Runtime, builtins};

use super::flood::{self, Comparison};
use super::load::Prompts;
use super::rig::Rig;
use super::{quantile, table};
use crate::config::source::PolicySource;
use crate::control::open;

pub fn run() -> anyhow::Result<()> {
    let runtime = Runtime::new(Limits::default(), None)?;
    let builtin = |name| open(&runtime, Kind::Policy, &PolicySource::Builtin(name), Default::default());
    let policy = builtin(builtins::DEFAULT_POLICY)?;
    let filter = builtin("fair_share")?;
    table("µs to place a request and release it, beside tenants at their caps", &["Tenants", "Held", "p50", "p99"]);
    for (tenants, held) in [(1, 0), (1, 3000), (3000, 3000)] {
        beside(&runtime, &filter, tenants, held)?;
    }
    let columns = [
        "Limited by",
        "p95 ms alone",
        "Beside the flood",
        "With `fair_share`",
        "Requests a second",
        "With `fair_share`",
    ];
    table("A light tenant's time to first token beside a flood, in simulation", &columns);
    for shape in flood::SHAPES {
        let Comparison { alone, unfiltered, filtered } = flood::compare(shape, &policy, &filter)?;
        let waits = [&alone, &unfiltered, &filtered].map(|figures| format!("{:.0}", figures.light_p95_ms)).join(" | ");
        println!(
            "| {} | {waits} | {:.1} | {:.1} |",
            shape.name, unfiltered.requests_per_second, filtered.requests_per_second
        );
    }
    Ok(())
}

fn beside(runtime: &Runtime, filter: &Arc<Deployment>, tenants: usize, held: usize) -> anyhow::Result<()> {
    let rig = Rig::new(runtime, builtins::DEFAULT_POLICY, Settings::default(), 8)?;
    let prompts = Prompts::new(64, None);
    rig.router.change_rules(|rules| rules.add(Scope::Default, filter.clone()))?;
    let capped = |number: usize| -> anyhow::Result<Arc<Request>> {
        let tenant = Tenant::new(&(number % tenants).to_string(), 1.0, Some(1));
        rig.prepare(Route::Chat, prompts.next(), Caller::new(Some(tenant), 0))
    };
    let start = |number| {
        let mut reservation = rig.place(capped(number)?)?;
        reservation.first_token();
        anyhow::Ok(reservation)
    };
    let _running = (0..tenants).map(start).collect::<Result<Vec<_>, _>>()?;
    let hold = |number| {
        anyhow::Ok(rig.router.submit(rig.router.route_request(capped(number)?, Pool::Regular), || Box::new(drop)))
    };
    let _held = (0..held).map(hold).collect::<Result<Vec<_>, _>>()?;
    rig.router.tick();
    anyhow::ensure!(rig.router.cluster().report().held_requests == held, "the requests were not held");
    let mut times = Vec::new();
    for _ in 0..5000 {
        let request = rig.prepare(Route::Chat, prompts.next(), Caller::default())?;
        let began = Instant::now();
        drop(rig.place(request)?);
        rig.router.tick();
        times.push(began.elapsed().as_secs_f64() * 1e6);
    }
    println!("| {tenants} | {held} | {:.1} | {:.1} |", quantile(&mut times, 0.5), quantile(&mut times, 0.99));
    Ok(())
}
