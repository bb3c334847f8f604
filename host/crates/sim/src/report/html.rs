//! A simulation's report as one page that needs no script and no other file.

use super::plot::{Series, SizePoint, bars, distribution, escape, shares, sizes};
use super::results::{LEGEND, LIMIT, Report};
use super::table::{Table, percent, seconds};
use crate::engine::EngineModel;
use crate::figures::Figures;

fn table(Table { title, headings, rows, verdict }: &Table) -> String {
    let row = |tag: &str, cells: &[String]| {
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>()
        )
    };
    let unless_empty = |open: &str, text: &str, close: &str| {
        if text.is_empty() { String::new() } else { format!("{open}{}{close}\n", escape(text)) }
    };
    let title = unless_empty("<h2>", title, "</h2>");
    let verdict = unless_empty("<p class=\"verdict\">", verdict, "</p>");
    let rows: String = rows.iter().map(|cells| row("td", cells)).collect();
    format!("{title}{verdict}<div class=\"scroll\"><table>\n{}{rows}</table></div>\n", row("th", headings))
}

pub fn html(report: &Report) -> String {
    let EngineModel { cache_tokens, prefill_rate, step_ms, chunk_tokens, max_batch, .. } = report.setup.engine;
    let which =
        if report.setup.fleet.iter().all(|worker| worker.engine == report.setup.engine) { "Each" } else { "The first" };
    let summary = escape(&report.summary());
    let tables: String = report.tables().iter().map(table).collect();
    let answers: String =
        report.answers().iter().map(|text| format!("<p class=\"verdict\">{}</p>\n", escape(text))).collect();
    let warnings: String =
        report.warnings().map(|text| format!("<p class=\"warning\">{}</p>\n", escape(&text))).collect();
    let style = include_str!("style.css");
    let legend = LEGEND.join(" ");
    let plots = plots(report);
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Pointsman simulation</title>
<style>{style}</style>
<h1>Pointsman simulation</h1>
{answers}{warnings}<p>{summary}.</p>
{tables}<p class="note">{which} modelled engine caches {cache_tokens} tokens, prefills {prefill_rate:.0} a second in chunks of
{chunk_tokens}, takes at least {step_ms:.1} ms a step and has a batch of up to {max_batch}.</p>
<p class="note">{legend}</p>
<div class="plots">
{plots}</div>
</html>
"#
    )
}

fn plots(report: &Report) -> String {
    let mut measured = Vec::new();
    let mut by_worker = Vec::new();
    for standing in &report.comparison.ranking.order {
        let name = &*standing.policy;
        let position = Some(standing.position);
        let result = &report.comparison.policies[standing.position];
        if let Some(figures) = &result.whole.figures {
            measured.push(Series { name, position, value: figures });
        }
        by_worker.push(Series { name, position, value: &*result.requests_by_worker });
    }
    if let Some(figures) = &report.limit {
        measured.push(Series { name: LIMIT, position: None, value: figures });
    }

    [
        sizing_plots(report),
        bars("Mean time to first token", &pick(&measured, |figures| figures.ttft_ms.mean), seconds),
        bars("Mean total time", &pick(&measured, |figures| figures.total_ms.mean), seconds),
        distribution("Requests by time to first token", &pick(&measured, |figures| &*figures.ttft_ms.percentiles)),
        bars("Cache hit rate", &pick(&measured, |figures| figures.hit_rate), percent),
        shares("Requests by worker, busiest first", &by_worker),
    ]
    .concat()
}

/// One plot for each limit of the SLO, if fleet sizes were tried.
fn sizing_plots(report: &Report) -> String {
    let mut plots = String::new();
    if report.sizing.is_empty() {
        return plots;
    }
    for (at, limit) in report.comparison.questions.slo.iter().enumerate() {
        let series = report.sizing.iter().enumerate().map(|(position, sizing)| Series {
            name: &sizing.policy,
            position: Some(position),
            value: sizing
                .curve
                .iter()
                .map(|point| SizePoint { workers: point.workers as f64, ms: point.figures_ms[at] })
                .collect(),
        });
        plots += &sizes(&format!("{} by the number of workers", limit.name), &series.collect::<Vec<_>>(), limit.ms);
    }
    plots
}

fn pick<'a, T>(all: &[Series<'a, &'a Figures>], figure: impl Fn(&'a Figures) -> T) -> Vec<Series<'a, T>> {
    all.iter().map(|&Series { name, position, value }| Series { name, position, value: figure(value) }).collect()
}
