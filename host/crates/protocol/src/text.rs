//! Text from outside: bounded, and kept from acting as markup.

use std::borrow::Cow;

/// The longest start of `text` that fits in `max` bytes.
pub fn clip(text: &str, max: usize) -> &str {
    &text[..text.floor_char_boundary(max)]
}

/// Whether a character can start a line, drive a terminal or turn the text after it around.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the unprintable characters.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_plain_ascii = text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'));
    if is_plain_ascii || !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unprintable(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    Cow::Owned(escaped)
}

/// The first line of `text`, cut to `max_bytes`.
pub fn first_line(text: &str, max_bytes: usize) -> &str {
    clip(text.lines().next().unwrap_or_default(), max_bytes)
}

/// As in "1 worker" and "1,200 workers".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// The number with a comma between the thousands.
pub fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

/// Whether `name` is what the pattern says, in which each `*` stands for any text.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((start, middle)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = middle.rsplit_once('*').unwrap_or(("", middle));
    let Some(mut rest) = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) else { return false };
    for part in middle.split('*') {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    true
}

/// The candidate that `typed` is most likely a misspelling of.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&typed, name), name));
    scored.max_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        let patterns = ["a-b-c", "a-*", "*", "*-b-*", "a*b*c*", "a-b", "a-b*b-c", "*b", "a*c*b*"];
        let matched = patterns.map(|pattern| matches_pattern(pattern, "a-b-c"));
        assert_eq!(matched, [true, true, true, true, true, false, false, false, false]);
    }

    #[test]
    fn a_count_has_its_plural_and_its_commas() {
        assert_eq!(
            [0, 1, 1_002_030].map(|count| counted(count, "worker")),
            ["0 workers", "1 worker", "1,002,030 workers"]
        );
    }

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        assert_eq!(printable("a\n\u{1b}[31mé\"b"), "a\\n\\u{1b}[31mé\"b");
        assert_eq!(clip("aé", 2), "a");
    }
}
