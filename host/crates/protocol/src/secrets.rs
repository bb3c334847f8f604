//! Takes an engine's secrets out of its description of itself, before a client sees it.
//!
//! Engines add settings with every release, so this goes by the words in a setting's name.

use serde_json::Value;

const HIDDEN: &str = "<redacted>";
/// A shorter secret is not looked for in other text, where it would match by chance.
const LEAST_SEARCHED_BYTES: usize = 4;
/// Engines repeat a setting that is itself JSON as a string. So many levels of that are opened.
const MAX_NESTED_STRINGS: usize = 4;

fn is_secret(name: &str) -> bool {
    const STEMS: [&str; 8] =
        ["password", "passwd", "passphrase", "secret", "credential", "authorization", "apikey", "accesskey"];
    const TOKENS: [&str; 9] = ["hf", "hub", "auth", "access", "api", "admin", "bearer", "session", "sas"];
    let name = name.to_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    match words[..] {
        _ if STEMS.iter().any(|stem| name.contains(stem)) => true,
        [.., "key" | "keys"] | [.., "key", "a" | "b" | "id"] | ["token"] | ["watermark", "config"] => true,
        [.., kind, "token"] => TOKENS.contains(&kind),
        // llama.cpp's opens a tunnel straight to the engine.
        [.., "connect" | "access" | "auth" | "invite" | "pairing", "code"] => true,
        // A command line holds them all, under any abbreviation of their flags.
        [.., "command" | "argv" | "cmdline"] => true,
        _ => false,
    }
}

/// The body without its secrets, or none if it has none. `secrets` are the keys that the gateway sends to the engine.
/// A body that is not JSON loses only those.
pub fn redact(body: &[u8], mut secrets: Vec<String>) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(body);
    let parsed = serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}'));
    let is_json = parsed.is_ok();
    let before = parsed.unwrap_or_else(|_| text.into());
    let mut after = before.clone();
    remove_by_name(&mut after, &mut secrets, MAX_NESTED_STRINGS);
    secrets.retain(|secret| secret.len() >= LEAST_SEARCHED_BYTES);
    // One key may contain another.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    for_each_string(&mut after, &mut |text| hide_in(text, &secrets));

    (after != before).then(|| match after {
        Value::String(text) if !is_json => text.into_bytes(),
        json => json.to_string().into_bytes(),
    })
}

fn remove_by_name(value: &mut Value, found: &mut Vec<String>, nesting_left: usize) {
    match value {
        Value::Object(members) => members.retain(|name, member| {
            let is_removed = is_secret(name) && !matches!(member, Value::Null | Value::Bool(_));
            if is_removed {
                for_each_string(member, &mut |text| found.push(text.clone()));
            } else {
                remove_by_name(member, found, nesting_left);
            }
            !is_removed
        }),
        Value::Array(items) => {
            for item in items {
                remove_by_name(item, found, nesting_left);
            }
        }
        Value::String(text) if nesting_left > 0 && text.trim_start().starts_with(['{', '[']) => {
            let Ok(before) = serde_json::from_str::<Value>(text) else { return };
            let mut after = before.clone();
            remove_by_name(&mut after, found, nesting_left - 1);
            if after != before {
                *text = after.to_string();
            }
        }
        _ => {}
    }
}

fn for_each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => {
            for item in items {
                for_each_string(item, visit);
            }
        }
        Value::Object(members) => {
            for member in members.values_mut() {
                for_each_string(member, visit);
            }
        }
        _ => {}
    }
}

fn hide_in(text: &mut String, secrets: &[String]) {
    for secret in secrets {
        if text.contains(secret) {
            *text = text.replace(secret, HIDDEN);
        }
    }
    // The login of a URL.
    let mut from = 0;
    while let Some(found) = text[from..].find("://") {
        from += found + "://".len();
        let authority = text[from..].split(['/', ' ', '"', '\'', '\n']).next().unwrap_or_default();
        if let Some(login) = authority.rfind('@') {
            text.replace_range(from..from + login, HIDDEN);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_go_wherever_they_are_repeated_and_the_rest_stays() {
        let info = json!({
            "api_key": "hush-1", "admin_api_key": "hush-2", "ssl_keyfile_password": "hush-3", "watermark_key_b": 77,
            "connect_code": "hush-9",
            "launch_command": "serve --admin-api hush-4", "note": "started with hush-2 and hush-5",
            "hicache_storage_backend_extra_config": r#"{"secret_access_key": "hush-6", "bucket": "b"}"#,
            "internal_states": [{"api_key": "hush-7", "dp_size": 2}], "model_path": "s3://me:hush-8@bucket/m",
            "eos_token": "</s>", "max_total_tokens": 9, "hf_token": null,
        });
        let shown = String::from_utf8(redact(info.to_string().as_bytes(), vec!["hush-5".into()]).unwrap()).unwrap();
        assert!(!shown.contains("hush") && !shown.contains("77"), "{shown}");
        let shown: Value = serde_json::from_str(&shown).unwrap();
        assert_eq!(shown["hicache_storage_backend_extra_config"], r#"{"bucket":"b"}"#);
        assert_eq!((&shown["internal_states"], &shown["eos_token"]), (&json!([{"dp_size": 2}]), &json!("</s>")));
    }

    #[test]
    fn a_body_without_secrets_is_left_alone_and_plain_text_loses_known_keys() {
        assert_eq!(redact(br#"{ "dp_size": 1.50, "api_key": null }"#, vec!["hush-1".into()]), None);
        assert_eq!(redact(b"api_key='hush-1'", vec!["hush-1".into()]).unwrap(), b"api_key='<redacted>'");
    }
}
