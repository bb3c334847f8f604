//! Makes up for the counts that a reply lacks, or has for only one of its choices, so that no output is free.

use super::{Meter, Usage};
use crate::engines::Dialect;
use crate::prompt::Prompt;

const BYTES_PER_TOKEN: f64 = 4.0;

/// What a request says of its reply. The default makes up for nothing.
#[derive(Clone, Copy, Default)]
pub struct Expected {
    /// The limit on output, over all the request's choices.
    most_output: f64,
    /// How many choices the request has, if its engine counts only one of several.
    choices: Option<f64>,
    is_batch: bool,
}

impl Expected {
    pub fn new(prompt: &Prompt, dialect: &Dialect) -> Self {
        if !prompt.generates() {
            return Self::default();
        }
        let prompts = prompt.batch().unwrap_or(1).max(1);
        let choices = prompts as f64 * prompt.samples() as f64;
        Self {
            most_output: prompt.output_limit(dialect.output_limit).map_or(f64::INFINITY, |each| each * choices),
            choices: (dialect.counts_one_choice && choices > 1.0).then_some(choices),
            is_batch: prompts > 1,
        }
    }

    /// The part of `usage` that holds for the whole request, and the output by the reply's own size, for lack of a count.
    pub fn complete(self, usage: Usage, meter: &Meter) -> (Usage, u32) {
        let by_size = (meter.bytes as f64 / BYTES_PER_TOKEN).min(self.most_output);
        let output = match self.choices.zip(usage.completion) {
            _ if meter.line.is_some() => meter.token_events(),
            Some((choices, each)) => (choices * each) as u32,
            None => by_size as u32,
        };
        match self.choices {
            None => (usage, output),
            Some(_) if self.is_batch => (Usage::default(), output),
            Some(_) => (Usage { completion: None, ..usage }, output),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engines;
    use crate::prompt::Route;

    #[test]
    fn output_that_an_engine_leaves_out_is_estimated() {
        let llamacpp = engines::ALL.iter().find(|dialect| dialect.counts_one_choice).unwrap();
        let (counted, silent) = (r#"{"usage":{"prompt_tokens":3,"completion_tokens":6}}"#, format!("{:400}", "{}"));
        for (route, body, reply, expected) in [
            (Route::Completions, r#"{"prompt":"a","n":2}"#, counted, (Some(3.0), 12)),
            (Route::Completions, r#"{"prompt":["a","b","c"]}"#, counted, (None, 18)),
            (Route::Completions, r#"{"prompt":"a"}"#, &silent, (None, 100)),
            (Route::Completions, r#"{"prompt":"a","n_predict":7}"#, &silent, (None, 7)),
            (Route::Embeddings, r#"{"input":"a"}"#, &silent, (None, 0)),
        ] {
            let mut meter = Meter::new(false);
            meter.feed(&reply.to_owned().into());
            let (usage, output) =
                Expected::new(&Prompt::parse(route, body.into()).unwrap(), llamacpp).complete(meter.usage(), &meter);
            assert_eq!(((usage.prompt, output), usage.completion), (expected, None), "{body}");
        }
    }
}
