//! Where a policy comes from, as the operator names it: a built-in, a file or an artifact in a registry.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use oci_client::Reference;

use super::{LoadError, builtins};
use crate::text::{clip, nearest};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Builtin(&'static str),
    File(PathBuf),
    Oci(Reference),
}

impl Source {
    pub fn builtin(name: &str) -> Result<Self, LoadError> {
        let names = || builtins::ALL.iter().map(|builtin| builtin.name);
        builtins::find(name).map(|builtin| Self::Builtin(builtin.name)).ok_or_else(|| LoadError::UnknownName {
            name: clip(name, 64).to_owned(),
            nearest: nearest(clip(name, 64), names()).unwrap_or_default(),
            all: names().collect::<Vec<_>>().join(", "),
        })
    }

    /// What logs and metrics call the policy: the built-in's name, the file's without its extension, or the
    /// last part of the artifact's.
    pub fn name(&self) -> String {
        match self {
            Self::Builtin(name) => (*name).to_owned(),
            Self::File(path) => path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            Self::Oci(reference) => reference.repository().rsplit('/').next().unwrap_or_default().to_owned(),
        }
    }
}

impl FromStr for Source {
    type Err = LoadError;

    fn from_str(typed: &str) -> Result<Self, LoadError> {
        if let Some((_, reference)) = typed.trim().split_once("://").filter(|(to, _)| to.eq_ignore_ascii_case("oci")) {
            let reference = reference.parse::<Reference>().map_err(|cause| LoadError::Reference(cause.to_string()))?;
            return match reference.digest() {
                Some(digest) if !digest.starts_with("sha256:") => Err(LoadError::Reference("another digest".into())),
                _ => Ok(Self::Oci(reference)),
            };
        }
        let path = PathBuf::from(typed);
        Self::builtin(typed).or_else(|unknown| {
            if typed.contains(['/', '\\', '.']) || path.is_file() { Ok(Self::File(path)) } else { Err(unknown) }
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(_) => f.write_str("built-in"),
            Self::File(path) => path.display().fmt(f),
            Self::Oci(reference) => write!(f, "oci://{reference}"),
        }
    }
}
