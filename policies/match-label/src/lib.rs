//! A filter: a request with a header goes only to the workers whose label equals the header's value.
//!
//! The struct's fields are its settings. The gateway refuses to start the filter unless both are given.

use pointsman_sdk::{Filter, Request, Verdict, Workers};
use serde::Deserialize;

#[derive(Deserialize)]
struct MatchLabel {
    header: String,
    label: String,
}

impl Filter for MatchLabel {
    /// Refuses a name that no header could have, since the rule would silently never apply.
    fn check(&self) -> Result<(), String> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if self.header.is_empty() || !self.header.chars().all(is_name) || self.label.is_empty() {
            return Err("`header` must be a header's name, such as x-region, and `label` a label's".into());
        }
        Ok(())
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        match request.header(&self.header) {
            Some(wanted) => Verdict::Keep(workers.label_equals(&self.label, &wanted)),
            None => Verdict::KeepAll,
        }
    }
}

pointsman_sdk::export_filter!(MatchLabel);

#[cfg(test)]
mod tests {
    use pointsman_sdk::configure_filter;

    use super::*;

    #[test]
    fn the_header_picks_the_workers_whatever_its_case_and_without_it_all_stay() {
        let mut filter: MatchLabel = configure_filter(r#"{"header": "X-Region", "label": "region"}"#).unwrap();
        let workers = Workers::new(3).with_label("region", [Some("us"), None, Some("eu")]);
        let request = Request::default().with_header("x-region", "EU");
        assert_eq!(filter.apply(&request, &workers), Verdict::Keep(vec![false, false, true]));
        assert_eq!(filter.apply(&Request::default(), &workers), Verdict::KeepAll);
    }

    #[test]
    fn settings_that_could_never_match_are_refused() {
        for settings in ["{}", r#"{"header": "x-region"}"#, r#"{"header": "x-region: ", "label": "region"}"#] {
            assert!(configure_filter::<MatchLabel>(settings).is_err(), "{settings}");
        }
    }
}
