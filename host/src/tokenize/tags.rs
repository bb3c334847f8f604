//! Reads a template's tags as words, for the things that minijinja's stable interface cannot tell or do.

use std::collections::{HashMap, HashSet};

/// A `{% %}` or a `{{ }}`.
struct Tag<'a> {
    /// Where the first word starts in the source.
    at: usize,
    /// Names, strings with their quotes, and single signs. An expression starts with `{{`.
    words: Vec<&'a str>,
}

fn tags(source: &str) -> Vec<Tag<'_>> {
    let mut tags = Vec::new();
    let mut rest = source;
    let mut is_raw = false;
    while let Some(start) = rest.find('{') {
        rest = &rest[start..];
        let inside = rest.get(2..).unwrap_or_default().trim_start_matches(['-', '+']).trim_start();
        let (closer, mut words) = match rest.get(..2) {
            Some("{%") if !is_raw || inside.starts_with("endraw") => ("%}", Vec::new()),
            Some("{{") if !is_raw => ("}}", vec!["{{"]),
            Some("{#") if !is_raw => {
                rest = rest.split_once("#}").map_or("", |(_, after)| after);
                continue;
            }
            _ => {
                rest = &rest[1..];
                continue;
            }
        };

        let mut braces = 0;
        rest = inside;
        while !rest.is_empty() && (braces > 0 || !rest.starts_with(closer)) {
            let (word, after) = rest.split_at(word_length(rest));
            braces += i32::from(word == "{") - i32::from(word == "}");
            words.push(word);
            rest = after.trim_start();
        }
        words.pop_if(|word| matches!(*word, "-" | "+"));
        is_raw = words == ["raw"];
        tags.push(Tag { at: source.len() - inside.len(), words });
    }
    tags
}

fn word_length(text: &str) -> usize {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut chars = text.char_indices();
    match chars.next() {
        Some((_, quote @ ('"' | '\''))) => {
            while let Some((at, c)) = chars.next() {
                if c == quote {
                    return at + 1;
                } else if c == '\\' {
                    chars.next();
                }
            }
            text.len()
        }
        Some((_, c)) if !is_name(c) => c.len_utf8(),
        _ => text.find(|c| !is_name(c)).unwrap_or(text.len()),
    }
}

/// transformers' `{% generation %}` marks text for training. `{% with %}` has the same scope and white space.
pub fn without_generation(source: &str) -> String {
    let mut out = String::new();
    let mut copied = 0;
    for tag in tags(source) {
        if let [word @ ("generation" | "endgeneration")] = tag.words[..] {
            out.extend([&source[copied..tag.at], &word.replace("generation", "with")]);
            copied = tag.at + word.len();
        }
    }
    out + &source[copied..]
}

/// vLLM's sign that a template wants content as a list: it loops over a message's content, or has a macro do so.
pub fn loops_over_content(source: &str) -> bool {
    let tags = tags(source);
    let lists = lists_of_messages(&tags);
    let loops = tags.iter().filter_map(|tag| for_loop(&tag.words));
    let messages = loops.filter(|(_, over)| subject(over).is_some_and(|name| lists.contains(&name)));
    let contents: HashSet<_> = messages.map(|(message, _)| format!("{message}.content")).collect();
    let is_content = |words: &[&str]| subject(words).is_some_and(|name| contents.contains(&name));

    let mut calls: HashMap<&str, Vec<Vec<&[&str]>>> = HashMap::new();
    for Tag { words, .. } in tags.iter().filter(|tag| tag.words.first() != Some(&"macro")) {
        for at in (1..words.len()).filter(|&at| words[at] == "(") {
            calls.entry(words[at - 1]).or_default().push(arguments(&words[at + 1..]));
        }
    }

    // The plain names that stand for content at this point.
    let mut names = vec!["content"];
    for Tag { words, .. } in &tags {
        match &words[..] {
            ["macro", name, "(", rest @ ..] => {
                let parameters = arguments(rest);
                let given = calls.get(name).into_iter().flatten().flat_map(|call| call.iter().enumerate());
                // The parameter that an argument is for, if the argument is content.
                let parameter = |(position, argument): (usize, &&[&str])| match argument {
                    [name, "=", value @ ..] if is_content(value) => {
                        parameters.iter().find(|parameter| parameter.first() == Some(name))
                    }
                    [_, "=", ..] => None,
                    value if is_content(value) => parameters.get(position),
                    _ => None,
                };
                names = given.filter_map(parameter).filter_map(|words| words.first().copied()).collect();
            }
            ["endmacro", ..] => names = vec!["content"],
            _ => {}
        }
        if let Some((_, over)) = for_loop(words)
            && (is_content(over) || matches!(over, [name] if names.contains(name)))
        {
            return true;
        }
    }
    false
}

/// SGLang's sign that a template wants content as a list: it names a kind of media, or
/// loops over the content of a `message`.
pub fn seems_to_take_parts(source: &str) -> bool {
    let is_content = |name: String| matches!(&*name, "message.content" | "msg.content" | "m.content");
    ["image", "audio", "video", "vision"].iter().any(|media| source.contains(media))
        || tags(source)
            .iter()
            .filter_map(|tag| for_loop(&tag.words))
            .filter_map(|(_, over)| subject(over))
            .any(is_content)
}

/// Whether the template asks a value for this member, as `.name`, `['name']` or `.get('name')`.
pub fn reads_member(source: &str, name: &str) -> bool {
    let is_quoted = |word: &str| word.len() == name.len() + 2 && word.trim_matches(['\'', '"']) == name;
    tags(source).iter().flat_map(|tag| tag.words.windows(3)).any(|words| match *words {
        [_, ".", word] => word == name,
        ["[", word, "]"] | ["get", "(", word] => is_quoted(word),
        _ => false,
    })
}

/// `messages`, and whatever is set to some of them.
fn lists_of_messages(tags: &[Tag<'_>]) -> HashSet<String> {
    let mut assigned = Vec::new();
    for tag in tags {
        match &tag.words[..] {
            ["set", space, "=", "namespace", "(", rest @ ..] => {
                for argument in arguments(rest) {
                    if let [name, "=", value @ ..] = argument {
                        assigned.push((format!("{space}.{name}"), subject(value)));
                    }
                }
            }
            ["set", name, "=", value @ ..] => assigned.push(((*name).to_owned(), subject(value))),
            ["set", space, ".", name, "=", value @ ..] => assigned.push((format!("{space}.{name}"), subject(value))),
            _ => {}
        }
    }

    let mut lists = HashSet::from(["messages".to_owned()]);
    while let Some(found) = assigned.iter().position(|(_, from)| from.as_ref().is_some_and(|from| lists.contains(from)))
    {
        let (name, _) = assigned.swap_remove(found);
        lists.insert(name);
    }
    lists
}

/// A loop's variable, and what it runs over.
fn for_loop<'w, 'a>(words: &'w [&'a str]) -> Option<(&'a str, &'w [&'a str])> {
    let ["for", name, "in", rest @ ..] = words else { return None };
    Some((name, &rest[..outside_brackets(rest, &["if", "recursive"])]))
}

/// The position of the first of `ends` that is in no bracket, or of the bracket that closes them all.
fn outside_brackets(words: &[&str], ends: &[&str]) -> usize {
    let mut depth = 0;
    let end = words.iter().position(|word| {
        depth += i32::from(matches!(*word, "(" | "[" | "{")) - i32::from(matches!(*word, ")" | "]" | "}"));
        depth < 0 || (depth == 0 && ends.contains(word))
    });
    end.unwrap_or(words.len())
}

/// The arguments of a call, from the word after its opening bracket.
fn arguments<'w, 'a>(words: &'w [&'a str]) -> Vec<&'w [&'a str]> {
    let mut rest = &words[..outside_brackets(words, &[])];
    let mut found = Vec::new();
    while !rest.is_empty() {
        let end = outside_brackets(rest, &[","]);
        found.push(&rest[..end]);
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    found
}

/// `a.b` for `a.b` or `a['b']`, sliced or filtered or not. None for any other expression.
fn subject(words: &[&str]) -> Option<String> {
    let (first, mut rest) = words.split_first()?;
    let mut path = (*first).to_owned();
    loop {
        rest = match rest {
            [] => return Some(path),
            ["|", ..] => return (outside_brackets(rest, &["if", "or", "and", "+", "~"]) == rest.len()).then_some(path),
            [".", name, after @ ..] | ["[", name @ ("'content'" | "\"content\""), "]", after @ ..] => {
                path = format!("{path}.{}", name.trim_matches(['\'', '"']));
                after
            }
            ["[", inside @ ..] if inside.get(outside_brackets(inside, &[":"])) == Some(&":") => {
                inside.get(outside_brackets(inside, &[]) + 1..)?
            }
            _ => return None,
        }
    }
}
