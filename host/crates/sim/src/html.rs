//! A simulation's report as one page that needs no script and no other file.

use super::engine::EngineModel;
use super::plot::{Series, bars, distribution, escape, shares};
use super::report::{HEADINGS, LEGEND, LIMIT, PolicyResult, Report, percent, seconds};
use super::tally::Figures;

pub fn html(report: &Report) -> String {
    let EngineModel { cache_tokens, prefill_rate, step_ms, chunk_tokens, max_batch } = report.setup.engine;
    let summary = escape(&report.summary());
    let row = |tag: &str, cells: &[String]| {
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>()
        )
    };
    let headings = row("th", &HEADINGS.map(String::from));
    let rows: String = report.rows().map(|cells| row("td", &cells)).collect();
    let warnings: String =
        report.warnings().map(|text| format!("<p class=\"warning\">{}</p>\n", escape(&text))).collect();
    let (style, legend, plots) = (include_str!("report.css"), LEGEND.join(" "), plots(report));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Pointsman simulation</title>
<style>{style}</style>
<h1>Pointsman simulation</h1>
<p>{summary}.</p>
<p class="note">Each modelled engine caches {cache_tokens} tokens, prefills {prefill_rate} a second in chunks of
{chunk_tokens}, takes at least {step_ms} ms a step and runs up to {max_batch} requests.</p>
{warnings}<div class="scroll"><table>
{headings}{rows}</table></div>
<p class="note">{legend}</p>
<div class="plots">
{plots}</div>
</html>
"#
    )
}

fn plots(report: &Report) -> String {
    let names: Vec<_> = report.policies.iter().map(PolicyResult::name).collect();
    let policies =
        || report.policies.iter().zip(&names).enumerate().map(|(at, (result, name))| (Some(at), name, result));
    let measured: Vec<_> = policies()
        .filter_map(|(position, name, result)| Some(Series { name, position, value: result.figures.as_ref()? }))
        .chain(report.limit.as_ref().map(|value| Series { name: LIMIT, position: None, value }))
        .collect();
    let by_worker: Vec<_> = policies()
        .map(|(position, name, result)| Series { name, position, value: &*result.requests_by_worker })
        .collect();
    [
        bars("Mean time to first token", &pick(&measured, |figures| figures.ttft_ms.mean), seconds),
        bars("Mean total time", &pick(&measured, |figures| figures.total_ms.mean), seconds),
        distribution("Requests by time to first token", &pick(&measured, |figures| &*figures.ttft_ms.percentiles)),
        bars("Cache hit rate", &pick(&measured, |figures| figures.hit_rate), percent),
        shares("Requests by worker, busiest first", &by_worker),
    ]
    .concat()
}

fn pick<'a, T>(all: &[Series<'a, &'a Figures>], figure: impl Fn(&'a Figures) -> T) -> Vec<Series<'a, T>> {
    all.iter().map(|&Series { name, position, value }| Series { name, position, value: figure(value) }).collect()
}
