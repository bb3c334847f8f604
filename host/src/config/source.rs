//! Where a policy, a filter or a tokenizer comes from, as the operator names it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_client::Reference;
use pointsman_core::policy::Kind;
use pointsman_protocol::text::{clip, nearest};
use pointsman_wasm::builtins;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("there is no built-in {kind} {name:?}; did you mean {nearest}? The built-ins are {all}")]
    UnknownName { kind: Kind, name: String, nearest: &'static str, all: String },
    #[error("expected oci://REGISTRY/NAME:TAG or oci://REGISTRY/NAME@sha256:DIGEST, in lower case: {0}")]
    Reference(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicySource {
    Builtin(&'static str),
    File(PathBuf),
    Oci(Reference),
}

impl PolicySource {
    pub fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    pub fn builtin(kind: Kind, name: &str) -> Result<Self, SourceError> {
        let names = || builtins::of(kind).iter().map(|builtin| builtin.name);
        builtins::find(kind, name).map(|builtin| Self::Builtin(builtin.name)).ok_or_else(|| SourceError::UnknownName {
            kind,
            name: clip(name, 64).to_owned(),
            nearest: nearest(clip(name, 64), names()).unwrap_or_default(),
            all: names().collect::<Vec<_>>().join(", "),
        })
    }

    /// What logs and metrics call the policy: the built-in's name, the file's without its extension, or the
    /// last part of the artifact's. Every new project builds a file of one name, which is called after its folder.
    pub fn name(&self) -> String {
        match self {
            Self::Builtin(name) => (*name).to_owned(),
            Self::File(path) => {
                let whole = std::path::absolute(path).unwrap_or_default();
                let stem = path.file_stem().unwrap_or_default();
                let name = match whole.parent().and_then(Path::file_name) {
                    Some(folder) if stem == "policy" || stem == "filter" => folder,
                    _ => stem,
                };
                name.to_string_lossy().into_owned()
            }
            Self::Oci(reference) => reference.repository().rsplit('/').next().unwrap_or_default().to_owned(),
        }
    }

    pub fn parse(kind: Kind, typed: &str) -> Result<Self, SourceError> {
        if let Some((scheme, reference)) = typed.trim().split_once("://")
            && scheme.eq_ignore_ascii_case("oci")
        {
            let reference =
                reference.parse::<Reference>().map_err(|cause| SourceError::Reference(cause.to_string()))?;
            return match reference.digest() {
                Some(digest) if !digest.starts_with("sha256:") => Err(SourceError::Reference("another digest".into())),
                _ => Ok(Self::Oci(reference)),
            };
        }
        let path = PathBuf::from(typed);
        Self::builtin(kind, typed).or_else(|unknown| {
            if typed.contains(['/', '\\', '.']) || path.is_file() { Ok(Self::File(path)) } else { Err(unknown) }
        })
    }
}

impl FromStr for PolicySource {
    type Err = SourceError;

    fn from_str(typed: &str) -> Result<Self, SourceError> {
        Self::parse(Kind::Policy, typed)
    }
}

impl fmt::Display for PolicySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(_) => f.write_str("built-in"),
            Self::File(path) => path.display().fmt(f),
            Self::Oci(reference) => write!(f, "oci://{reference}"),
        }
    }
}

/// A tokenizer's folder, or its [`HubId`].
#[derive(Clone, PartialEq)]
pub struct TokenizerSource(pub String);

impl From<String> for TokenizerSource {
    fn from(typed: String) -> Self {
        Self(typed)
    }
}

/// A model on a Hugging Face hub: `OWNER/NAME` or just `NAME`, with or without `@REVISION`.
pub struct HubId<'a> {
    pub repository: &'a str,
    /// A branch, a tag, a commit, or a reference such as `refs/pr/1`.
    pub revision: &'a str,
}

impl<'a> HubId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        // No name starts with a dot, so none leads out of a cache's folder.
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        repository.splitn(2, '/').chain(revision.split('/')).all(is_name).then_some(Self { repository, revision })
    }

    /// The revision as one segment of a URL or of a path.
    pub fn escaped_revision(&self) -> String {
        self.revision.replace('/', "%2F")
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.repository)
    }
}
