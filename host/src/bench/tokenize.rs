//! The cost of tokenizing a first and a follow-up turn: shaping the request, the template and the tokenizer.

use std::time::Instant;

use serde_json::{Value, json};

use super::{quantile, table};
use crate::tokenize::{Cache, Hub, Tokenizer};
use pointsman_protocol::engines::Conversion;
use pointsman_protocol::prompt::{Prompt, Route};

const SAMPLES: usize = 100;
const TOKENS: usize = 12_000;
const MESSAGE_WORDS: usize = 150;
/// Real prose and code, so that words are as varied as in use.
const CORPUS: [&str; 4] = [
    include_str!("../config/file.rs"),
    include_str!("../sources/probes/prober.rs"),
    include_str!("../config/options.rs"),
    include_str!("../proxy/dispatch.rs"),
];

struct Sample {
    ms: f64,
    tokens: f64,
    uncached_tokens: f64,
}

pub async fn run(source: &str) -> anyhow::Result<()> {
    let tokenizer = Tokenizer::load(&Hub::from_environment(None), source, None).await?;
    let columns = ["Request", "Prompt tokens", "Not in the cache", "p50", "p99"];
    table(&format!("ms to tokenize with {source}"), &columns);
    let words: Vec<_> = CORPUS.iter().flat_map(|text| text.split_whitespace()).collect();
    let mut rng = fastrand::Rng::with_seed(7);
    let mut message = || (0..MESSAGE_WORDS).map(|_| words[rng.usize(..words.len())]).collect::<Vec<_>>().join(" ");
    for (name, route) in [("Chat", Route::Chat), ("Completions", Route::Completions)] {
        let measure = |texts: &[String], cache: &Cache| {
            let prompt = Prompt::parse(route, body(route, texts).to_string().into())?;
            let started = Instant::now();
            let tokens = tokenizer.tokens(route, prompt.document().root(), Conversion::PLAIN, 0, cache)?;
            anyhow::Ok(Sample {
                ms: started.elapsed().as_secs_f64() * 1e3,
                tokens: tokens.total as f64,
                uncached_tokens: (tokens.total - tokens.reused) as f64,
            })
        };
        let cache = Cache::default();
        let mut turns = [Vec::new(), Vec::new()];
        for _ in 0..SAMPLES {
            let mut texts = vec![message()];
            let scratch = Cache::default();
            while measure(&texts, &scratch)?.tokens < TOKENS as f64 {
                texts.extend([message(), message()]);
            }
            turns[0].push(measure(&texts, &cache)?);
            texts.extend([message(), message()]);
            turns[1].push(measure(&texts, &cache)?);
        }
        for (turn, samples) in ["first turn", "follow-up turn"].into_iter().zip(turns) {
            let of =
                |figure: fn(&Sample) -> f64, share| quantile(&mut Vec::from_iter(samples.iter().map(figure)), share);
            let tokens = of(|sample| sample.tokens, 0.5);
            let uncached = of(|sample| sample.uncached_tokens, 0.5);
            let [p50, p99] = [0.5, 0.99].map(|share| of(|sample| sample.ms, share));
            println!("| {name}, {turn} | {tokens} | {uncached} | {p50:.2} | {p99:.2} |");
        }
    }
    Ok(())
}

fn body(route: Route, texts: &[String]) -> Value {
    if route == Route::Completions {
        return json!({"prompt": texts.join("\n\n")});
    }
    let turns = ["user", "assistant"].into_iter().cycle().zip(texts);
    json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text})).collect::<Vec<_>>()})
}
