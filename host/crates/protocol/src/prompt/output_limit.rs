//! Where the APIs have their limit on output.

use super::{Edit, Prompt, Route};

type Field = &'static [&'static str];

const MAX_COMPLETION_TOKENS: Field = &["max_completion_tokens"];
const MAX_TOKENS: Field = &["max_tokens"];
const MAX_OUTPUT_TOKENS: Field = &["max_output_tokens"];
const MAX_NEW_TOKENS: Field = &["sampling_params", "max_new_tokens"];
const SAMPLING_MAX_TOKENS: Field = &["sampling_params", "max_tokens"];
const N_PREDICT: Field = &["n_predict"];

/// The fields that limit output. If a request has several, the first in this list counts.
pub const OUTPUT_LIMITS: [Field; 7] = [
    MAX_COMPLETION_TOKENS,
    MAX_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_NEW_TOKENS,
    SAMPLING_MAX_TOKENS,
    &["options", "num_predict"],
    N_PREDICT,
];

impl Prompt {
    /// The limit that the request sets on its output, with an engine's `own` field first. A negative number means no limit.
    pub fn output_limit(&self, own: Option<Field>) -> Option<f64> {
        let number = |field| {
            let text = str::from_utf8(self.member(field)?.raw()).ok()?;
            text.parse::<f64>().ok().filter(|limit| limit.is_finite())
        };
        own.into_iter().chain(OUTPUT_LIMITS).find_map(number).filter(|limit| *limit >= 0.0)
    }

    /// Whether the reply has output tokens, as far as that is known.
    pub fn generates(&self) -> bool {
        match self.route {
            Route::Embeddings | Route::Rerank | Route::Other => false,
            // llama.cpp's `/infill`.
            Route::OtherPrompt => self.has_key("input_prefix"),
            _ => true,
        }
    }

    /// The edits that keep the output to `most` tokens, whichever field the client has used. They follow the `earlier` ones.
    pub fn output_cap(&self, most: u64, earlier: &[Edit<'_>]) -> Vec<Edit<'static>> {
        let given = self.member(MAX_COMPLETION_TOKENS).is_some_and(|limit| !limit.is_null());
        let needed = match self.route {
            // OpenAI refuses a chat that has both fields.
            Route::Chat if given && !earlier.contains(&Edit::Remove(MAX_COMPLETION_TOKENS)) => {
                Some(MAX_COMPLETION_TOKENS)
            }
            Route::Chat | Route::Completions | Route::Messages => Some(MAX_TOKENS),
            Route::Responses => Some(MAX_OUTPUT_TOKENS),
            Route::Generate => Some(MAX_NEW_TOKENS),
            Route::TokenGenerate => Some(SAMPLING_MAX_TOKENS),
            Route::OtherPrompt if self.generates() => Some(N_PREDICT),
            Route::OtherPrompt => None,
            Route::Embeddings | Route::Rerank | Route::Other => return Vec::new(),
        };
        OUTPUT_LIMITS.map(|path| Edit::Cap { path, most, adds: needed == Some(path) }).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_holds_under_every_name_and_never_raises_a_limit() {
        for (route, sent, capped) in [
            (Route::Chat, r#"{"a": 1.0}"#, r#"{"a": 1.0,"max_tokens":9}"#),
            (Route::Chat, r#"{"max_completion_tokens":99}"#, r#"{"max_completion_tokens":9}"#),
            (Route::Chat, r#"{"max_tokens":5,"max_completion_tokens":null}"#, ""),
            (
                Route::Chat,
                r#"{"max_tokens":5,"max_tokens":"99","n_predict":-1}"#,
                r#"{"max_tokens":5,"max_tokens":9,"n_predict":9}"#,
            ),
            (Route::Responses, r#"{"max_output_tokens":null}"#, r#"{"max_output_tokens":9}"#),
            (
                Route::Generate,
                r#"{"sampling_params":[{"max_new_tokens":3},{}]}"#,
                r#"{"sampling_params":[{"max_new_tokens":3},{"max_new_tokens":9}]}"#,
            ),
            (Route::Embeddings, r#"{"input":"a"}"#, ""),
        ] {
            let prompt = Prompt::parse(route, sent.into()).unwrap();
            let expected = if capped.is_empty() { sent } else { capped };
            assert_eq!(prompt.splice(&prompt.output_cap(9, &[])).unwrap(), expected);
        }
    }

    #[test]
    fn a_cap_follows_other_edits() {
        let prompt = Prompt::parse(Route::Chat, r#"{"max_completion_tokens":5}"#.into()).unwrap();
        let mut edits = vec![Edit::Remove(MAX_COMPLETION_TOKENS), Edit::Set(N_PREDICT, "50")];
        edits.extend(prompt.output_cap(9, &edits));
        assert_eq!(prompt.splice(&edits).unwrap(), r#"{"n_predict":9,"max_tokens":9}"#);
    }
}
