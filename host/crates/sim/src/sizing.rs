//! Finds the fewest workers with which a policy meets the limits on some traffic.

use serde::Serialize;

use crate::figures::{Outcome, limit};
use crate::run::run;
use crate::setup::{Routing, Setup};
use crate::slo::Limit;
use crate::trace::Row;

#[derive(Serialize)]
pub struct Sizing {
    pub policy: String,
    /// None if no number does.
    pub workers: Option<usize>,
    pub verdict: String,
    /// The sizes that were tried, smallest first.
    pub curve: Vec<Point>,
}

#[derive(Serialize)]
pub struct Point {
    pub workers: usize,
    pub meets_slo: bool,
    /// One for each limit. Refusals can make it endless, which in JSON is null.
    pub figures_ms: Vec<f64>,
}

/// Doubles or halves the setup's workers until the answer is between two sizes, and then bisects.
pub fn find_workers(
    setup: &Setup,
    rows: &[Row],
    (label, routing): &(String, Routing),
    (slo, most): (&[Limit], usize),
    progress: &dyn Fn(),
) -> anyhow::Result<Sizing> {
    let figures = |outcomes: &[Outcome]| slo.iter().map(|it| it.figure(outcomes.iter())).collect::<Vec<_>>();
    let unreachable = slo.iter().zip(figures(&limit(setup.ideal_engine(), rows))).find(|(it, least)| *least > it.ms);
    let (mut curve, mut too_few, mut enough) = (Vec::new(), 0, None);
    let mut workers = setup.workers.min(most);
    loop {
        let figures_ms = figures(&run(&Setup { workers, ..setup.clone() }, rows, routing, 0, progress)?.outcomes);
        let meets_slo = slo.iter().zip(&figures_ms).all(|(it, figure)| *figure <= it.ms);
        curve.push(Point { workers, meets_slo, figures_ms });
        if meets_slo {
            enough = Some(workers)
        } else {
            too_few = workers
        }
        // Without hope, a few more sizes still show where the curve levels off.
        let is_hopeless = unreachable.is_some() && curve.len() > 3;
        workers = enough.map_or((workers * 2).min(most), |enough| too_few.midpoint(enough));
        if workers == too_few || (is_hopeless && enough.is_none()) {
            break;
        }
    }
    curve.sort_by_key(|point| point.workers);
    let verdict = match (enough, unreachable) {
        (Some(1), _) => format!("With {label}, 1 worker meets the SLO."),
        (Some(workers), _) => format!("With {label}, {workers} workers meet the SLO, and {too_few} do not."),
        (None, Some((it, least))) => format!(
            "With {label}, no number of workers meets the SLO: even with an idle engine for every request and one unbounded \
             cache, {} is {:.3} s.",
            it.name,
            least / 1e3
        ),
        (None, None) => {
            format!("With {label}, no number of workers that was tried, up to --max-workers {most}, meets the SLO.")
        }
    };
    Ok(Sizing { policy: label.clone(), workers: enough, verdict, curve })
}
