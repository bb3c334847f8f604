//! Lays out what commands print. Much of it comes from gateways and policies, so all of it is escaped.

use std::io::{ErrorKind, Write};

use pointsman_protocol::text::printable;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Default, derive_more::Display)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, text: impl AsRef<str>) {
        self.0 += printable(text.as_ref()).trim_end();
        self.0.push('\n');
    }

    /// Indented, so that no line of a traceback can pass for one of ours.
    pub fn quote(&mut self, text: &str) {
        for line in text.lines() {
            self.line(format!("    {}", line.replace('\t', "    ")));
        }
    }

    /// The first `text_columns` are set to the left, and the rest, which hold numbers, to the right.
    pub fn table(&mut self, text_columns: usize, rows: impl IntoIterator<Item: IntoIterator<Item: AsRef<str>>>) {
        let rows: Vec<Vec<String>> =
            rows.into_iter().map(|row| row.into_iter().map(|cell| printable(cell.as_ref()).into()).collect()).collect();
        let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &rows {
            let padded = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
                let padding = " ".repeat(width - cell.chars().count());
                if column < text_columns { format!("  {cell}{padding}") } else { format!("  {padding}{cell}") }
            });
            self.line(padded.collect::<String>());
        }
    }

    pub fn json(value: &impl Serialize) -> anyhow::Result<Self> {
        Ok(Self(serde_json::to_string_pretty(value)? + "\n"))
    }

    /// A reader that leaves early, as `head` does, is no error.
    pub fn print(&self) -> anyhow::Result<()> {
        match std::io::stdout().write_all(self.0.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// A policy's traceback keeps its line breaks. Every other control character is escaped.
pub fn print_error(error: &anyhow::Error) {
    for line in format!("error: {error:#}").lines() {
        eprintln!("{}", printable(line));
    }
}

/// A value for people: a string bare, a number short, and nothing as a dash.
pub fn plain(value: impl Serialize) -> String {
    let value = &json!(value);
    match (value, value.as_f64()) {
        (Value::String(text), _) => text.clone(),
        (Value::Null, _) => "-".to_owned(),
        (_, Some(number)) if number != 0.0 && !(1e-3..1e12).contains(&number.abs()) => format!("{number:.3e}"),
        (_, Some(number)) => format!("{number:.3}").trim_end_matches('0').trim_end_matches('.').to_owned(),
        _ => value.to_string(),
    }
}

/// Ends a command that has already said all that there is to say.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
pub struct Exit(pub u8);
