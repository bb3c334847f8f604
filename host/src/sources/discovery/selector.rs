//! Label selectors as other routers take them: `KEY=VALUE` pairs that must all match.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

use pointsman_protocol::text::clip;

/// Checked here by the API server's rules, since there a mistake would look like an outage.
#[derive(Debug, PartialEq)]
pub struct Selector(String);

impl Selector {
    /// One argument may hold several pairs. The last value of a key counts, as in other routers.
    pub fn parse(arguments: &[String]) -> anyhow::Result<Self> {
        let items = arguments.iter().flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()));
        let mut pairs = BTreeMap::new();
        for item in items.map(|item| item.trim_matches(['"', '\''])).filter(|item| !item.is_empty()) {
            let pair = item.split_once("==").or_else(|| item.split_once('='));
            let pair = pair.filter(|(key, value)| is_key(key) && (value.is_empty() || is_name(value)));
            let (key, value) =
                pair.with_context(|| format!("{:?} is not a label as KEY=VALUE, such as app=vllm", clip(item, 400)))?;
            pairs.insert(key, value);
        }
        ensure!(!pairs.is_empty(), "it is empty, and would choose every pod; give labels such as app=vllm");
        Ok(Self(pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_name(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let is_inner = |c: char| is_edge(c) || matches!(c, '-' | '_' | '.');
    text.len() <= 63 && text.starts_with(is_edge) && text.ends_with(is_edge) && text.chars().all(is_inner)
}

pub fn is_namespace(text: &str) -> bool {
    is_name(text) && !text.contains(|c: char| c.is_ascii_uppercase() || matches!(c, '_' | '.'))
}

fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((domain, name)) => domain.len() <= 253 && domain.split('.').all(is_namespace) && is_name(name),
        None => is_name(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(arguments: &[&str]) -> Option<String> {
        Selector::parse(&arguments.iter().map(ToString::to_string).collect::<Vec<_>>()).ok().map(|selector| selector.0)
    }

    #[test]
    fn spellings_of_one_selector_agree() {
        for typed in [&["a.io/b=C", "d="][..], &["d= a.io/b=C\r\n"], &["'a.io/b==C,d='"], &["d=1", "a.io/b=C", "d="]] {
            assert_eq!(parsed(typed).as_deref(), Some("a.io/b=C,d="), "{typed:?}");
        }
        for typed in ["", " , ", "a", "=b", "a!=b", "a=b=c", "a in (b)", "A/b=c", "a=-", "a=b&watch=1", "a=é"] {
            assert_eq!(parsed(&[typed]), None, "{typed}");
        }
    }

    #[test]
    fn any_accepted_selector_reads_back_as_itself() {
        let parts = ["a", "B", "a=1", "=", ".", "/", "-", " ", ",", "!", "é", "'"];
        let mut rng = fastrand::Rng::with_seed(1);
        let typed = (0..20_000).map(|_| (0..rng.usize(1..6)).filter_map(|_| rng.choice(parts)).collect::<String>());
        let accepted: Vec<_> = typed.filter_map(|typed| parsed(&[&typed])).collect();
        assert!(accepted.len() > 500);
        for selector in accepted {
            assert_eq!(parsed(&[&selector]), Some(selector));
        }
    }
}
