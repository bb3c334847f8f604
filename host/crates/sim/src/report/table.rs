//! The tables that the terminal and the page share.

use std::fmt;

use crate::compare::{Comparison, Part, PolicyResult};
use crate::figures::Figures;
use crate::ranking::{Objective, Standing};

pub const FIGURE_HEADINGS: [&str; 7] =
    ["hit rate", "TTFT mean", "TTFT p50", "TTFT p95", "TTFT p99", "TPOT", "total mean"];

#[derive(Default)]
pub struct Table {
    pub title: String,
    pub headings: Vec<String>,
    /// A row may have fewer cells than there are headings.
    pub rows: Vec<Vec<String>>,
    pub verdict: String,
}

fn known(value: f64, show: impl Fn(f64) -> String) -> String {
    if value.is_finite() { show(value) } else { "-".to_owned() }
}

pub fn percent(share: f64) -> String {
    known(share, |share| format!("{:.1}%", share * 100.0))
}

pub fn seconds(ms: f64) -> String {
    known(ms, |ms| format!("{:.3} s", ms / 1e3))
}

/// One cell for each of [`FIGURE_HEADINGS`].
fn figure_cells(figures: Option<&Figures>) -> [String; 7] {
    let Some(Figures { hit_rate, ttft_ms, tpot_ms, total_ms }) = figures else { return ["-"; 7].map(String::from) };
    let [mean, p50, p95, p99, total] =
        [ttft_ms.mean, ttft_ms.p50, ttft_ms.p95, ttft_ms.p99, total_ms.mean].map(seconds);
    [percent(*hit_rate), mean, p50, p95, p99, known(*tpot_ms, |ms| format!("{ms:.1} ms")), total]
}

/// A cell with its heading.
type Cell = (&'static str, String);

impl Comparison {
    /// Best first, with the columns that say so beside the names. With a group, of its requests alone.
    pub fn table(&self, group: Option<&str>) -> Table {
        let ranking = group.map_or(&self.ranking, |name| &self.group_rankings[name]);
        let row = |standing: &Standing| {
            let result = &self.policies[standing.position];
            let part = group.map_or(&result.whole, |name| &result.groups[name]);
            let mut cells = vec![("policy", standing.policy.clone())];
            cells.extend(self.standing_cells(standing, part));
            cells.extend(FIGURE_HEADINGS.into_iter().zip(figure_cells(part.figures.as_ref())));
            cells.extend(further_cells(part, group.is_none().then_some(result)));
            cells
        };
        let rows: Vec<Vec<Cell>> = ranking.order.iter().map(row).collect();
        Table {
            title: String::new(),
            headings: rows[0].iter().map(|(heading, _)| (*heading).to_owned()).collect(),
            rows: rows.into_iter().map(|cells| cells.into_iter().map(|(_, cell)| cell).collect()).collect(),
            verdict: if group.is_some() { ranking.verdict.clone() } else { String::new() },
        }
    }

    fn standing_cells(&self, standing: &Standing, part: &Part) -> Vec<Cell> {
        let mut cells = Vec::new();
        if self.policies.len() > 1 {
            let [behind, low, high] =
                [standing.behind, standing.interval[0], standing.interval[1]].map(|share| share * 100.0);
            let is_level = standing.behind == 0.0 && standing.interval == [0.0; 2];
            cells.push((
                "behind",
                if is_level { "-".to_owned() } else { format!("{behind:.1}% ({low:.1} to {high:.1})") },
            ));
        }
        if self.questions.objective == Objective::Score {
            cells.push(("score", seconds(standing.cost)));
        }
        if let Some(goodput) = &part.goodput {
            cells.push(("SLO", if goodput.meets_slo { "met" } else { "missed" }.to_owned()));
            cells.push(("goodput", format!("{:.2}/s ({})", goodput.per_second, percent(goodput.share))));
        }
        cells
    }
}

fn further_cells(part: &Part, whole: Option<&PolicyResult>) -> Vec<Cell> {
    let mut cells = Vec::new();
    if let Some(result) = whole {
        cells.push(("balance", known(result.balance.unwrap_or(f64::NAN), |balance| format!("{balance:.2}"))));
        cells.push(("fallback", result.fallbacks.to_string()));
    }
    cells.push(("refused", part.refused.to_string()));
    if let Some(PolicyResult { turns_per_minute: Some(turns), session_ms: Some(session), .. }) = whole {
        let longest = seconds(part.figures.as_ref().map_or(f64::NAN, |figures| figures.ttft_ms.max));
        cells.extend([
            ("turns a minute", format!("{turns:.1}")),
            ("session mean", seconds(session.mean)),
            ("TTFT max", longest),
        ]);
    }
    cells
}

impl Table {
    /// A row that has only the figures, under their headings.
    pub(super) fn add_figures(&mut self, name: &str, figures: Option<&Figures>) {
        let before = self.headings.iter().position(|heading| heading == FIGURE_HEADINGS[0]).unwrap_or(1);
        let mut cells = vec![String::new(); before];
        name.clone_into(&mut cells[0]);
        cells.extend(figure_cells(figures));
        self.rows.push(cells);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = || [&self.headings].into_iter().chain(&self.rows);
        let width = |column: usize| {
            rows().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.headings.len()).map(width).collect();
        if !self.title.is_empty() {
            writeln!(out, "{}\n", self.title)?;
        }
        if !self.verdict.is_empty() {
            writeln!(out, "{}\n", self.verdict)?;
        }
        for row in rows() {
            write!(out, "{}{}", row[0], " ".repeat(widths[0] - row[0].chars().count()))?;
            for (cell, &width) in row.iter().zip(&widths).skip(1) {
                write!(out, "  {cell:>width$}")?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
