//! The settings of a policy or a filter as the operator gives them: typed out, or in files.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indexmap::IndexMap;
use pointsman_core::policy::PolicySettings;
use serde_json::Value;

use crate::files::read_file;

#[derive(Clone, Debug, PartialEq)]
pub enum Given {
    Value(Value),
    File(PathBuf),
}

impl Given {
    /// What follows `KEY=` in a flag.
    pub fn parse(text: &str) -> Self {
        match text.trim().strip_prefix('@') {
            Some(path) if !path.is_empty() => Self::File(path.into()),
            _ => Self::Value(json_or_text(text)),
        }
    }

    /// Config files of version 1 may have any other text that starts with `@`, so only `@NAME.json` names a file there.
    pub fn in_config(value: Value, folder: &Path) -> Self {
        match value.as_str().and_then(|text| text.strip_prefix('@')) {
            Some(path) if is_json(path.as_ref()) => Self::File(folder.join(path)),
            _ => Self::Value(value),
        }
    }

    fn read(&self) -> anyhow::Result<Value> {
        let path = match self {
            Self::Value(value) => return Ok(value.clone()),
            Self::File(path) => path,
        };
        let text = read_file(path)?;
        ensure!(!text.trim().is_empty(), "{} is empty", path.display());
        // A damaged list must not pass for a string.
        if is_json(path) {
            return serde_json::from_str(&text).with_context(|| format!("{} is not JSON", path.display()));
        }
        Ok(json_or_text(text.trim()))
    }
}

/// Writes the form that [`Given::parse`] reads.
impl fmt::Display for Given {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(value) => value.fmt(out),
            Self::File(path) => write!(out, "@{}", path.display()),
        }
    }
}

fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

pub(super) fn json_or_text(text: &str) -> Value {
    match text.trim() {
        "True" | "TRUE" => true.into(),
        "False" | "FALSE" => false.into(),
        trimmed => serde_json::from_str(trimmed).unwrap_or_else(|_| text.into()),
    }
}

/// Each key once, in the order in which they were first given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GivenSettings(IndexMap<String, Given>);

impl GivenSettings {
    pub fn extend(&mut self, settings: impl IntoIterator<Item = (String, Given)>) {
        self.0.extend(settings);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Given)> {
        self.0.iter()
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.values().filter_map(|given| if let Given::File(path) = given { Some(&**path) } else { None })
    }

    /// Blocks while it reads the files.
    pub fn read(&self) -> anyhow::Result<PolicySettings> {
        let read = |(key, given): (&String, &Given)| {
            anyhow::Ok((key.clone(), given.read().with_context(|| format!("the setting `{key}`"))?))
        };
        Ok(PolicySettings::default().with(self.0.iter().map(read).collect::<Result<Vec<_>, _>>()?))
    }
}
