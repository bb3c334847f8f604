//! Says which flag an error is about, so that `Options::locate` can add where that flag was set.

use std::fmt::Display;

/// An error, or an error's context. Prints as the flag, followed by `rest`.
#[derive(Debug, thiserror::Error)]
#[error("{flag}{rest}")]
pub struct AboutFlag {
    flag: String,
    rest: String,
}

/// `flag` is written with its dashes: `.context(about("--port"))`.
pub fn about(flag: &str) -> AboutFlag {
    AboutFlag { flag: flag.to_owned(), rest: String::new() }
}

impl AboutFlag {
    /// Goes on with the sentence that the flag starts.
    pub fn says(self, words: impl Display) -> Self {
        Self { rest: format!(" {words}"), ..self }
    }

    /// Gives the cause after a colon.
    pub fn because(self, cause: impl Display) -> Self {
        Self { rest: format!(": {cause}"), ..self }
    }

    /// The flag's name, without the dashes.
    pub fn name(&self) -> &str {
        self.flag.trim_start_matches('-')
    }
}
