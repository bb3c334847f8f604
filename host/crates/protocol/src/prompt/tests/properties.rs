//! Seeded property tests against serde_json.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{oracle, parse};
use crate::prompt::{Edit, Route};

/// Long runs of plain text, of the usual escapes and of backslashes, so that each lands on every block boundary.
fn string() -> impl Strategy<Value = String> {
    let run = prop_oneof![
        "[a-z ]{0,70}",
        "[nu \"\n]{0,90}",
        r#"[\\"u/]{0,5}"#,
        r"\\{0,70}",
        "[漢字한]{0,12}",
        "[\\x00-\\x20é漢😀\\x7f\\[\\]{},:]{0,4}",
    ];
    prop::collection::vec(run, 0..6).prop_map(|runs| runs.concat())
}

fn ids() -> impl Strategy<Value = Vec<u32>> {
    prop::collection::vec((any::<u32>(), 0..32_u32).prop_map(|(id, shift)| id >> shift), 0..60)
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        prop::sample::select(&[0.5, -12.25, 1e20, 1e-7]).prop_map(Value::from),
        string().prop_map(Value::from),
        ids().prop_map(Value::from),
    ];
    leaf.prop_recursive(11, 24, 3, |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from), object(inner)]
    })
}

fn object(inner: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    let key = "a|b|c|model|prompt|messages|content|tools|input|[~/\"é01]{0,2}";
    prop::collection::vec((key, inner), 0..5).prop_map(Value::from_iter)
}

/// Writes JSON as some client might: with any spacing, and with or without optional escapes.
struct Writer {
    rng: Rng,
    space: &'static [&'static str],
    escape_one_in: u32,
}

impl Writer {
    fn spell(value: &Value, seed: u64) -> String {
        let mut rng = Rng::with_seed(seed);
        let space = rng.choice([&[""][..], &["", " "], &["", " ", "\r\n\t "]]).unwrap();
        let escape_one_in = rng.choice([1, 10, 300, u32::MAX]).unwrap();
        Writer { rng, space, escape_one_in }.value(value)
    }

    fn value(&mut self, value: &Value) -> String {
        let json = match value {
            Value::String(text) => self.string(text),
            Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|item| self.value(item))).join(",")),
            Value::Object(members) => {
                let members = members.iter().map(|(key, member)| self.value(&json!(key)) + ":" + &self.value(member));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
            scalar => scalar.to_string(),
        };
        [self.rng.choice(self.space).unwrap(), &*json, self.rng.choice(self.space).unwrap()].concat()
    }

    fn string(&mut self, text: &str) -> String {
        let mut out = String::from('"');
        for character in text.chars() {
            if self.rng.u32(..self.escape_one_in) > 0 {
                let quoted = json!(character).to_string();
                out += &quoted[1..quoted.len() - 1];
            } else if character == '/' {
                out += "\\/";
            } else {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    out += &if self.rng.bool() { format!("\\u{unit:04x}") } else { format!("\\u{unit:04X}") };
                }
            }
        }
        out + "\""
    }
}

/// What an edit means, on a tree.
fn edit_tree(object: &mut Value, path: &[&str], set: Option<&Value>) {
    let Some(members) = object.as_object_mut() else { return };
    match (path, set) {
        ([key], Some(value)) => drop(members.insert(key.to_string(), value.clone())),
        ([key], None) => drop(members.shift_remove(*key)),
        _ => {
            if set.is_some() && members.get(path[0]).is_none_or(Value::is_null) {
                members.insert(path[0].into(), json!({}));
            }
            members.get_mut(path[0]).into_iter().for_each(|child| edit_tree(child, &path[1..], set));
        }
    }
}

/// Few cases, since tests run unoptimized; `PROPTEST_CASES` asks for more.
fn config() -> ProptestConfig {
    ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn reads_valid_json_as_serde_does(body in object(value()), seed: u64) {
        oracle::check(Writer::spell(&body, seed).as_bytes());
    }

    #[test]
    fn judges_damaged_json_as_serde_does(value in value(), ids in ids(), seed: u64) {
        let (body, mut rng) = (json!({"prompt": ids, "a": value}).to_string(), Rng::with_seed(seed));
        for _ in 0..12 {
            let (mut damaged, at) = (body.clone().into_bytes(), rng.usize(..body.len()));
            let inserted = rng.choice(*b"\"\\,:[]{}0 -.e1").filter(|_| rng.bool());
            damaged.splice(at..at + rng.usize(..2), inserted);
            oracle::check(&damaged);
            prop_assert!(crate::prompt::Prompt::parse(Route::Chat, body.as_bytes()[..at].to_vec().into()).is_err());
        }
    }

    #[test]
    fn text_is_the_strings_joined(strings in prop::collection::vec(string(), 1..4), limit in 0..400_usize, seed: u64) {
        let prompt = parse(Route::Completions, Writer::spell(&json!({"prompt": strings}), seed));
        let joined = Vec::from_iter(strings.iter().filter(|text| !text.is_empty()).cloned()).join("\n");
        prop_assert_eq!(prompt.text(limit), joined.chars().take(limit).collect::<String>());
        prop_assert_eq!(prompt.text(usize::MAX), joined);
        prop_assert_eq!(prompt.batch(), Some(strings.len()));
    }

    #[test]
    fn ids_are_read_in_any_spacing(ids in ids(), seed: u64) {
        let body = json!({"prompt": ids});
        for body in [body.to_string(), body.to_string().replace(',', ", "), Writer::spell(&body, seed)] {
            prop_assert_eq!(parse(Route::Completions, body).tokens().to_vec(), ids.clone());
        }
    }

    #[test]
    fn two_spellings_hash_alike(texts in [string(), string(), string()], tool in value(), seed: u64) {
        let content = json!([{"type": "text", "text": texts[0]}, {"image_url": {"url": texts[1]}}]);
        let body = json!({"messages": [{"role": "user", "content": content}], "tools": [tool], "cache_salt": texts[2]});
        let [plain, spelled] = [body.to_string(), Writer::spell(&body, seed)].map(|body| parse(Route::Chat, body));
        prop_assert_eq!(plain.blocks("m"), spelled.blocks("m"));
        prop_assert_eq!(plain.text_bytes(), spelled.text_bytes());
        let expected = format!("{}\n{}", body["tools"], texts[0]);
        prop_assert_eq!(spelled.text(usize::MAX), &expected[..expected.len() - usize::from(texts[0].is_empty())]);
    }

    #[test]
    fn splicing_bytes_equals_editing_the_tree(
        mut body in object(prop_oneof![value(), object(value())]),
        edits in prop::collection::vec(
            (prop::collection::vec(prop::sample::select(&["a", "b", "\""]), 1..3), 0..4_usize), 0..5),
        seed: u64,
    ) {
        let prompt = parse(Route::Other, Writer::spell(&body, seed));
        let mut spliced = Vec::new();
        for (path, choice) in &edits {
            let json = ["null", "7", r#"{"a":1}"#].get(*choice);
            spliced.push(json.map_or(Edit::Remove(path), |json| Edit::Set(path, json)));
            edit_tree(&mut body, path, json.map(|json| json.parse().unwrap()).as_ref());
        }
        prop_assert_eq!(serde_json::from_slice::<Value>(&prompt.splice(&spliced).unwrap()).unwrap(), body);
    }
}
