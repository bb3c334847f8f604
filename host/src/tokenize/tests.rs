//! Seeded tests that a text's pieces add up to the whole, for each way that tokenizers split text.

use fastrand::Rng;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::cache::Cache;
use super::encoder::Encoder;
use super::pieces::Spacing;

/// BPE over a few letters. `space` is how its vocabulary spells one.
fn tokenizer(space: &str, joins_words: bool, normalizer: &Value, pre_tokenizer: &Value) -> Tokenizer {
    let mut merges = vec![["a", "b"], [space, "a"], [space, space], ["b", "b"], [space, "ab"], ["\n", "\n"]];
    if joins_words {
        merges.insert(0, ["b", space]);
    }
    let singles = ["?", "a", "b", "1", "<", ">", "|", "\n", "Ċ", space].map(str::to_owned);
    let words = singles.into_iter().chain(merges.iter().map(|pair| pair.concat()));
    let vocab: Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let kinds = [
        ("<|>", false, false, false),
        ("<|>>", false, true, false),
        ("<<", true, false, false),
        ("|1", false, false, true),
    ];
    let added = kinds.iter().zip(vocab.len()..).map(|((content, lstrip, rstrip, single_word), id)| {
        json!({"id": id, "content": content, "lstrip": lstrip, "rstrip": rstrip, "single_word": single_word,
            "normalized": false, "special": true})
    });
    let file = json!({"added_tokens": added.collect::<Vec<_>>(), "normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
        "model": {"type": "BPE", "unk_token": "?", "vocab": vocab, "merges": merges}});
    file.to_string().parse().unwrap()
}

fn tokenizers() -> Vec<Tokenizer> {
    let bytes =
        |prefix| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": true});
    let meta = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let legacy = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let none = Value::Null;
    let kinds = [
        ("Ġ", none.clone(), bytes(false)),
        ("Ġ", none.clone(), bytes(true)),
        ("▁", none.clone(), meta("first")),
        ("▁", none.clone(), meta("always")),
        ("▁", legacy, none.clone()),
        ("▁", replace, none),
    ];
    let both = |(space, normalizer, splitter): (_, Value, Value)| {
        [false, true].map(|joins| tokenizer(space, joins, &normalizer, &splitter))
    };
    kinds.into_iter().flat_map(both).collect()
}

fn text(rng: &mut Rng, parts: usize) -> String {
    let all = ["a", "b", "ab", "a b", "b a", " ", " ", "\n", "1", "<|>", "<|>>", "<<", "|1", "<", ">"];
    (0..parts).filter_map(|_| rng.choice(all)).collect()
}

#[test]
fn a_growing_text_has_the_ids_that_it_would_have_whole() {
    let (mut rng, cache) = (Rng::with_seed(1), Cache::default());
    for (number, whole) in tokenizers().into_iter().enumerate() {
        let encoder = Encoder::new(whole.clone(), Spacing { at_token: 1, at_word: 3 }).unwrap();
        for _ in 0..40 {
            let mut grown = String::new();
            for _ in 0..4 {
                grown += &text(&mut rng, 8);
                let ids = encoder.encode(&grown, false, 0, &cache).unwrap().ids;
                assert_eq!(ids, whole.encode_fast(&*grown, false).unwrap().get_ids(), "tokenizer {number}: {grown:?}");
            }
        }
    }
}

#[test]
fn a_follow_up_tokenizes_about_its_new_text_unless_its_salt_is_another() {
    let (encoder, cache) = (Encoder::new(tokenizers().remove(0), Spacing::default()).unwrap(), Cache::default());
    let mut rng = Rng::with_seed(2);
    let first = text(&mut rng, 4000);
    let second = first.clone() + &text(&mut rng, 40);
    assert_eq!(encoder.encode(&first, false, 0, &cache).unwrap().reused, 0);
    let encoded = encoder.encode(&second, false, 0, &cache).unwrap();
    assert!(encoded.ids.len() - encoded.reused < 300 && encoded.reused > 3000);
    assert_eq!(encoder.encode(&second, false, 1, &cache).unwrap().reused, 0);
}

#[test]
fn the_cache_keeps_to_its_size_and_drops_the_least_recent() {
    let cache = Cache::new(10_000);
    for key in 0..100 {
        cache.put(key, vec![0; 100].into());
        assert!(cache.get(0).is_some() && cache.bytes() <= 10_000);
    }
    assert!(cache.get(1).is_none() && cache.get(99).is_some());
}
