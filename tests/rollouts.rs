//! Pushes that are kept and shared, and candidates that are tried first.

mod kept;
mod shadow;
mod shared;
mod trial;

use http::Method;

use crate::policies::rig::{Rig, accepted, tiny};
use crate::support::{Reply, chat};

const BY_REGION: [&str; 7] = ["filter", "push", "match_label", "--set", "header=x-region", "--set", "label=region"];

impl Rig {
    /// Puts a policy live that always routes to that worker.
    async fn pin_to(&self, index: u8) {
        accepted(&self.push(&tiny(index, 0), &[("name", &format!("to_{index}"))]).await);
    }

    async fn policy_name(&self) -> String {
        self.status().await["name"].as_str().unwrap().to_owned()
    }

    async fn roll_back(&self) -> String {
        accepted(&self.manage(Method::POST, "policy/rollback").await)["name"].as_str().unwrap().to_owned()
    }

    /// No worker has a region, so such a request is served only without the filter.
    async fn filters_by_region(&self) -> bool {
        Reply::of(self.chat(&chat("a")).header("x-region", "eu")).await.status == 503
    }
}
