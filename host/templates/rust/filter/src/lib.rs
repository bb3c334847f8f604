//! Keeps one region's requests on that region's workers.

use pointsman_sdk::{Filter, Request, Verdict, Workers};
use serde::Deserialize;

/// The fields are the operator's settings.
#[derive(Deserialize)]
#[serde(default)]
struct OwnRegion {
    region: String,
}

impl Default for OwnRegion {
    fn default() -> Self {
        Self { region: "eu".into() }
    }
}

impl Filter for OwnRegion {
    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        let wanted = request.header("x-region").unwrap_or_default();
        if !wanted.eq_ignore_ascii_case(&self.region) {
            return Verdict::KeepAll;
        }
        Verdict::Keep(workers.label_equals("region", &self.region))
    }
}

pointsman_sdk::export_filter!(OwnRegion);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_regions_requests_are_narrowed() {
        let mut filter = OwnRegion::default();
        let workers = Workers::new(2).with_label("region", [None, Some("eu")]);
        let request = Request::default().with_header("x-region", "EU");
        assert_eq!(filter.apply(&request, &workers), Verdict::Keep(vec![false, true]));
        assert_eq!(filter.apply(&Request::default(), &workers), Verdict::KeepAll);
    }
}
