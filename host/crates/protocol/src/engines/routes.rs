//! The routes that an engine's file lists. A route that no engine lists is closed to clients.

use crate::salt::SALT_FIELD;
use crate::stored::STREAM_ROUTE;

/// A route on which the model reads a prompt.
#[derive(Clone, Copy)]
pub struct Inference {
    pub path: &'static str,
    /// Where the body can have a cache salt.
    pub salt_field: Option<&'static [&'static str]>,
    /// The body can have a `priority`.
    pub takes_priority: bool,
    /// The route only passes its body on to other routes, so what it can reach may change with any release.
    pub is_wrapper: bool,
}

impl Inference {
    pub(super) const fn at(path: &'static str) -> Self {
        Self { path, salt_field: None, takes_priority: false, is_wrapper: false }
    }

    pub(super) const fn salt(self) -> Self {
        self.salt_at(SALT_FIELD)
    }

    pub(super) const fn salt_at(self, field: &'static [&'static str]) -> Self {
        Self { salt_field: Some(field), ..self }
    }

    pub(super) const fn priority(self) -> Self {
        Self { takes_priority: true, ..self }
    }

    pub(super) const fn wrapper(self) -> Self {
        Self { is_wrapper: true, ..self }
    }
}

/// In a path, `{id}` stands for any one segment.
pub struct Routes {
    pub inference: &'static [Inference],
    /// Work that leaves nothing in the prefix cache, such as tokenizing or drawing a picture.
    pub utility: &'static [&'static str],
    /// Routes that change nothing, and show nothing of any client's.
    pub reads: &'static [&'static str],
    /// Routes that read or change one thing that the engine keeps for a client.
    pub stored: &'static [&'static str],
}

impl Routes {
    pub(super) const NONE: Self = Self { inference: &[], utility: &[], reads: &[], stored: &[] };

    pub fn inference_at(&self, path: &str) -> Option<Inference> {
        self.inference.iter().find(|route| route.path == path).copied()
    }

    pub fn resumes_streams(&self) -> bool {
        self.stored.contains(&STREAM_ROUTE)
    }

    pub(super) fn takes(&self, path: &str, writes: bool) -> bool {
        let is_among = |patterns: &[&str]| patterns.iter().any(|pattern| matches(pattern, path));
        let is_inference = self.inference_at(path).is_some_and(|route| !route.is_wrapper);
        is_among(self.stored) || if writes { is_inference || is_among(self.utility) } else { is_among(self.reads) }
    }
}

fn matches(pattern: &str, path: &str) -> bool {
    let Some((before, after)) = pattern.split_once("{id}") else { return pattern == path };
    let id = path.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
    id.is_some_and(|id| !id.is_empty() && !id.contains('/'))
}
