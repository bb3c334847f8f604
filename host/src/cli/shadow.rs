//! Lays out what a shadow has shown.

use pointsman_core::routing::ShadowReport;

use super::output::{Page, plain};

/// The gateway keeps more, which `--json` has.
const SHOWN_DISAGREEMENTS: usize = 10;

pub fn describe(page: &mut Page, report: ShadowReport) {
    let ShadowReport { candidate, kind, scope, decisions, agreed, faults, skipped, .. } = &report;
    page.line(format!("{}: shadow {kind} for {scope}", candidate.name));
    let counts = [("decisions", decisions), ("agreed", agreed), ("faults", faults), ("skipped", skipped)];
    let mut facts = counts.map(|(name, count)| [name.to_owned(), count.to_string()]).to_vec();
    if let Some(times) = &report.decision_ms {
        facts.push(["time".to_owned(), format!("{} ms at p50, {} at p99", plain(times.p50), plain(times.p99))]);
    }
    page.table(2, facts);

    if !report.disagreements.is_empty() {
        page.line("Recent disagreements, which `pointsman explain` opens:");
        let rows =
            report.disagreements.iter().take(SHOWN_DISAGREEMENTS).map(|row| [&*row.request_id, &row.live, &row.shadow]);
        page.table(3, [["request", "live", "shadow"]].into_iter().chain(rows));
    }
    if let Some(fault) = &report.last_fault {
        page.line("Its last fault:");
        page.quote(fault);
    }
    for warning in &report.warnings {
        page.line(format!("Warning: {warning}."));
    }
    page.line(format!("Note: {}.", report.caveat));
}
