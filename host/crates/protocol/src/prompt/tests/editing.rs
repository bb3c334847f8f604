//! Reading single fields of a body, and editing it.

use super::parse;
use crate::prompt::{Edit, Prompt, Route, top_level_field};

fn splice(body: &str, edits: &[Edit<'_>]) -> String {
    String::from_utf8(parse(Route::Other, body).splice(edits).unwrap().into()).unwrap()
}

#[test]
fn pointers_follow_the_rfc() {
    let prompt = parse(Route::Other, r#"{"a/b":{"~":[1, {"": 2}]},"z":null}"#);
    assert_eq!(prompt.field("/a~1b/~0").unwrap(), r#"[1, {"": 2}]"#);
    assert_eq!(prompt.field("/a~1b/~0/1/").unwrap(), "2");
    for absent in ["z", "/z/0", "/a~1b/~0/01", "/a~1b/~0/+1", "/a~1b/~0/-"] {
        assert_eq!(prompt.field(absent), None, "{absent}");
    }
    assert!(prompt.has_key("z") && !prompt.has_key("~"));
}

#[test]
fn only_policies_are_held_to_64_kib() {
    let body = |size: usize| format!(r#"{{"a":"{}"}}"#, "x".repeat(size - 2));
    assert_eq!(parse(Route::Other, body(65_536)).field("/a").unwrap().len(), 65_536);
    assert_eq!(parse(Route::Other, body(65_537)).field("/a"), None);
    assert_eq!(top_level_field(body(65_537).into(), "a").unwrap().len(), 65_537);
    assert_eq!(top_level_field(r#"{"a":1"#.into(), "a"), None);
}

#[test]
fn untouched_bytes_survive() {
    let body = r#"{ "z": 1e400, "stream" : true, "seed": 123456789012345678901234567890, "x": "\u00e9" }"#;
    assert_eq!(
        splice(body, &[Edit::Set(&["stream"], "false"), Edit::Set(&["room"], "9223372036854775807")]),
        body.replace("true", "false").replace(" }", r#","room":9223372036854775807 }"#)
    );
}

#[test]
fn edits_reach_every_duplicate() {
    let body = r#"{"a":1,"b":2,"\u0061":3}"#;
    assert_eq!(splice(body, &[Edit::Set(&["a"], "0")]), r#"{"a":0,"b":2,"\u0061":0}"#);
    assert_eq!(splice(body, &[Edit::Remove(&["a"])]), r#"{"b":2}"#);
}

#[test]
fn a_parent_is_made_only_for_a_set_and_only_in_place_of_nothing() {
    let set = [Edit::Set(&["p", "k"], "1")];
    assert_eq!(splice("{}", &set), r#"{"p":{"k":1}}"#);
    assert_eq!(splice(r#"{"p":null}"#, &set), r#"{"p":{"k":1}}"#);
    assert_eq!(splice(r#"{"p":[]}"#, &set), r#"{"p":[]}"#);
    assert_eq!(splice("{}", &[Edit::Remove(&["p", "k"])]), "{}");
}

#[test]
fn only_an_object_has_anything_to_read_or_edit() {
    for prompt in [Prompt::empty(), parse(Route::Chat, "[1]"), parse(Route::Chat, "7"), parse(Route::Chat, r#""{""#)] {
        assert_eq!((prompt.splice(&[]), prompt.field("/a"), prompt.model()), (None, None, None));
        assert_eq!((prompt.samples(), prompt.text(9), prompt.blocks("m").hashes), (1, String::new(), vec![]));
    }
    assert_eq!(Prompt::empty().field(""), None);
}
