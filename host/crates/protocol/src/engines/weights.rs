//! How engines and trainers name the weights that an engine runs.

use bytes::Bytes;

use super::Update;
use crate::prompt::{Document, Value};
use crate::text::clip;

const MAX_VERSION_BYTES: usize = 512;
/// What vLLM and SGLang report until they are given a version.
const NO_VERSION: &str = "default";

/// A control request that changes an engine's weights, or their version.
pub struct WeightUpdate {
    pub kind: Update,
    /// The version that the request gives, or else the path of its checkpoint.
    pub version: Option<String>,
}

impl WeightUpdate {
    /// None for any other control request.
    pub fn of(path: &str, body: &Bytes) -> Option<Self> {
        let body = Document::parse(body.clone()).ok();
        let field = |key| body.as_ref()?.root().get(key);
        let reloads =
            path.ends_with("/collective_rpc") && field("method").is_some_and(|method| method.is("reload_weights"));
        let kind = super::control(path).weights.or(reloads.then_some(Update::Whole))?;
        let version = ["weight_version", "new_version", "model_path"].into_iter().find_map(|key| name(field(key)?));
        Some(Self { kind, version })
    }
}

/// Reads the answer to a dialect's `weight_version_route`. None unless the engine has been given a version.
pub fn reported_version(body: Bytes) -> Option<String> {
    name(Document::parse(body).ok()?.root().get("weight_version")?)
}

fn name(value: Value<'_>) -> Option<String> {
    let text = value.string().map(String::from).or_else(|| Some(value.integer()?.to_string()))?;
    (!text.is_empty() && text != NO_VERSION).then(|| clip(&text, MAX_VERSION_BYTES).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_is_known_by_its_route_and_named_by_its_body() {
        for (path, body, expected) in [
            ("/update_weights_from_disk", r#"{"model_path":"/a"}"#, Some((Update::Whole, Some("/a")))),
            (
                "/update_weights_from_disk",
                r#"{"model_path":"/a","weight_version":7}"#,
                Some((Update::Whole, Some("7"))),
            ),
            ("/update_weights_from_tensor", r#"{"weight_version":null}"#, Some((Update::Part, None))),
            ("/finish_weight_update", r#"{"weight_version":"v2"}"#, Some((Update::End, Some("v2")))),
            ("/update_weight_version", r#"{"new_version":"v2"}"#, Some((Update::Naming, Some("v2")))),
            ("/collective_rpc", r#"{"method":"reload_weights"}"#, Some((Update::Whole, None))),
            ("/collective_rpc", r#"{"method":"other"}"#, None),
            ("/init_weights_update_group", "", None),
        ] {
            let update = WeightUpdate::of(path, &body.into());
            assert_eq!(update.as_ref().map(|update| (update.kind, update.version.as_deref())), expected, "{path}");
        }
    }
}
