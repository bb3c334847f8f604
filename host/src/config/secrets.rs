//! Keeps keys and passwords out of clap's errors, which quote the argument that they are about.

use clap::error::{ContextKind, ContextValue};

/// The values that follow a flag for a secret, misspelled or not. A key with a space in it is several.
fn secrets(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let mut follows_secret = false;
    let mut awaits_value = false;
    let mut secrets = Vec::new();
    for argument in arguments {
        // The first value may look like a flag itself.
        if std::mem::take(&mut awaits_value) || (follows_secret && !argument.starts_with("--")) {
            secrets.push(argument.clone());
        }
        if let Some(flag) = argument.strip_prefix("--") {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            follows_secret = ["api", "key", "password"].iter().any(|word| name.contains(word));
            awaits_value = follows_secret && name == flag;
            if follows_secret {
                secrets.push(value.to_owned());
            }
        }
    }
    secrets
}

pub fn hide(mut error: clap::Error) -> clap::Error {
    let secrets = secrets(std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()));
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand, ContextKind::InvalidValue] {
        let Some(ContextValue::String(quoted)) = error.get(kind) else { continue };
        // A flag and its value come as one argument when they were quoted together.
        let has_value = quoted.starts_with("--") && quoted.contains(' ') && !quoted.contains(['<', '[']);
        let is_secret = !quoted.is_empty() && secrets.iter().any(|secret| secret.starts_with(quoted));
        if quoted.contains('@') || has_value || is_secret {
            let shown = match quoted.split_once(' ') {
                Some((flag, _)) if has_value => format!("{flag} (hidden)"),
                _ => "(hidden)".to_owned(),
            };
            error.insert(kind, ContextValue::String(shown));
            error.remove(ContextKind::Suggested);
        }
    }
    error
}
