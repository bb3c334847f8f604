//! The help, and `docs/flags.md`, which is written from the help that clap makes of the gateway's flags.

use super::run;
use crate::support::command;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/flags.md");
const REWRITE: &str = "POINTSMAN_REWRITE_FLAGS";
const INTRODUCTION: &str = "\
# Flags

Each flag is also [a variable and a config key](configuration.md). Defaults are in parentheses. A test writes this page from `pointsman --help-all`.

";

/// One flag of a command's `--help-all`.
struct Entry {
    heading: String,
    /// Such as `--port <PORT>`.
    usage: String,
    /// The lines under the usage, joined.
    text: String,
}

fn entries(subcommand: &str) -> Vec<Entry> {
    let help = run(command().args(subcommand.split(' ')).arg("--help-all")).out;
    let mut entries: Vec<Entry> = Vec::new();
    let mut heading = "";
    for line in help.lines().skip_while(|line| *line != "Options:").filter(|line| !line.trim().is_empty()) {
        match line.len() - line.trim_start().len() {
            0 => heading = line.trim_end_matches(':'),
            1..=6 => entries.push(Entry { heading: heading.into(), usage: line.trim().into(), text: String::new() }),
            _ => entries.last_mut().unwrap().text += &format!(" {}", line.trim()),
        }
    }
    entries.retain(|entry| !entry.usage.contains("--help"));
    entries
}

/// Takes a note such as `[default: 3]` out of `text`, and returns its value.
fn take_note(text: &mut String, label: &str) -> Option<String> {
    let (before, rest) = text.split_once(&format!(" [{label}: "))?;
    let (value, after) = rest.split_once(']')?;
    let value = value.to_owned();
    *text = format!("{before}{after}");
    Some(value)
}

/// Sets the flags in a text as code.
fn markdown(text: &str) -> String {
    let mark = |word: &str| {
        let flag = word.trim_end_matches([',', ';', '.']);
        if flag.starts_with("--") { word.replace(flag, &format!("`{flag}`")) } else { word.replace('*', "`*`") }
    };
    text.split_whitespace().map(mark).collect::<Vec<_>>().join(" ")
}

fn list_item(entry: &Entry) -> String {
    let mut text = entry.text.clone();
    take_note(&mut text, "env");
    let default = take_note(&mut text, "default").map(|value| format!(" ({})", markdown(&value))).unwrap_or_default();
    if let Some(alias) = take_note(&mut text, "alias").or_else(|| take_note(&mut text, "aliases")) {
        text += &format!(". Also {alias}");
    }
    if let Some(values) = take_note(&mut text, "possible values") {
        text += &format!(". One of {values}");
    }
    if let Some((help, values)) = text.split_once(" Possible values: - ") {
        let described = values.split(" - ").map(|value| format!("`{}", value.replacen(':', "`:", 1)));
        text = format!("{help}. {}", described.collect::<Vec<_>>().join(". "));
    }

    let usage = entry.usage.replace("[<", "").replace(">...]", "...").replace(['<', '>'], "");
    format!("- `{usage}`{default}: {}\n", markdown(&text))
}

#[test]
fn the_page_of_flags_is_what_the_help_says() {
    let entries = entries("launch");
    assert!(entries.len() > 100);
    let mut page = INTRODUCTION.to_owned();
    for section in entries.chunk_by(|a, b| a.heading == b.heading) {
        if section[0].heading != "Options" {
            page += &format!("\n## {}\n\n", section[0].heading);
        }
        page.extend(section.iter().map(list_item));
    }

    if std::env::var_os(REWRITE).is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(PAGE).is_ok_and(|committed| committed == page),
        "docs/flags.md differs from the help; rewrite it with `{REWRITE}=1 cargo test --workspace --test gateway config::help`"
    );
}

#[test]
fn a_commands_own_flags_are_not_listed_under_a_heading_of_shared_ones() {
    for (subcommand, flags) in [
        ("policy push", "--shadow --wait --watch"),
        ("filter push", "--before --shadow --wait --watch"),
        ("policy trial", "--block-secs --blocks --measure --promote"),
        ("filter trial", "--block-secs --blocks --measure --promote"),
        ("policy rollback", "--wait"),
    ] {
        let entries = entries(subcommand);
        for flag in flags.split(' ') {
            let entry = entries.iter().find(|entry| entry.usage.split(' ').next() == Some(flag)).unwrap();
            assert_eq!(entry.heading, "Options", "{subcommand} {flag}");
        }
    }
}
