//! Follows an engine through the calls of a weight update, to tell whether it has the whole of it.

use std::sync::Arc;

use pointsman_core::fleet::{MarkId, WeightMark};
use pointsman_protocol::engines::Update;
use serde::{Deserialize, Serialize};

/// How an engine came out of its last update.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weights {
    version: Option<Arc<str>>,
    is_for_all: bool,
    missed: Option<Missed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Missed {
    /// The missed call's digest. None if the engine has missed several.
    call: Option<u64>,
    /// The pause that the fleet was in.
    pause: Option<MarkId>,
    /// SGLang takes an update's version with any part of it.
    has_other_parts: bool,
    /// The version that the engine reported then.
    had: Option<Arc<str>>,
}

/// One control request of an update.
pub struct UpdateCall {
    pub kind: Update,
    pub version: Option<Arc<str>>,
    /// The digest of the call's path and body.
    pub digest: u64,
    pub pause: Option<MarkId>,
    /// The call was sent to all the engines of a model, and not to some by name.
    pub is_for_all: bool,
}

impl Weights {
    /// The weights that the operator says an engine has.
    pub fn declared(version: Arc<str>) -> Self {
        Self { version: Some(version), is_for_all: false, missed: None }
    }

    pub fn is_missed(&self) -> bool {
        self.missed.is_some()
    }

    pub fn mark(&self, id: MarkId) -> WeightMark {
        let mut doubtful_versions = Vec::new();
        if let Some(missed) = &self.missed {
            doubtful_versions.extend(missed.had.clone());
            if missed.has_other_parts {
                doubtful_versions.extend(self.version.clone());
            }
        }
        WeightMark {
            id,
            version: self.version.clone(),
            is_missed: self.is_missed(),
            doubtful_versions,
            is_for_all: self.is_for_all,
        }
    }

    /// Whether the call belongs to the update of which this has missed a part.
    fn is_continued_by(&self, missed: &Missed, call: &UpdateCall) -> bool {
        match (call.kind, self.version.as_ref().zip(call.version.as_ref())) {
            (Update::Whole, _) => false,
            (Update::End | Update::Naming, _) => true,
            (Update::Part, Some((missed_version, version))) => missed_version == version,
            (Update::Part, None) => call.pause.is_some() && call.pause == missed.pause,
        }
    }

    /// How an engine stands after a call. `earlier` is how it stood before, and `had` the version that it reported.
    /// None if the call says nothing of its weights.
    pub fn after(earlier: Option<&Self>, call: &UpdateCall, has_accepted: bool, had: Option<Arc<str>>) -> Option<Self> {
        let unfinished = earlier.and_then(|earlier| {
            earlier.missed.clone().filter(|missed| call.is_for_all && earlier.is_continued_by(missed, call))
        });
        let was_missed = earlier.and_then(|earlier| earlier.missed.clone());
        let missed = match (call.kind, has_accepted) {
            (Update::Naming, false) => return None,
            (Update::Naming, true) => was_missed.map(|missed| Missed { has_other_parts: true, ..missed }),
            (_, true) => unfinished
                .filter(|missed| missed.call != Some(call.digest))
                .map(|missed| Missed { has_other_parts: true, ..missed }),
            (_, false) => Some(match unfinished {
                Some(missed) => Missed { call: missed.call.filter(|digest| *digest == call.digest), ..missed },
                None => {
                    let has_version = earlier.is_some_and(|earlier| earlier.version == call.version);
                    Missed { call: Some(call.digest), pause: call.pause, has_other_parts: has_version, had }
                }
            }),
        };

        let is_for_all = match call.kind {
            Update::Naming => earlier.is_some_and(|earlier| earlier.is_for_all),
            _ => call.is_for_all,
        };
        let so_far = match call.kind {
            Update::End => earlier.and_then(|earlier| earlier.version.clone()),
            _ => None,
        };
        Some(Self { version: call.version.clone().or(so_far), is_for_all, missed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each call is its kind, its version or `-`, and its body. A `!` after it means that the engine missed it.
    fn is_missed(calls: &str, pause: Option<MarkId>) -> bool {
        let weights = calls.split(' ').fold(None, |earlier: Option<Weights>, text| {
            let kind = [Update::Whole, Update::Part, Update::End, Update::Naming]["WPEN".find(&text[..1]).unwrap()];
            let (version, digest) = (Some(&text[1..2]).filter(|version| *version != "-"), text.as_bytes()[2].into());
            let call = UpdateCall { kind, version: version.map(Arc::from), digest, pause, is_for_all: true };
            Weights::after(earlier.as_ref(), &call, !text.ends_with('!'), None).or(earlier)
        });
        weights.is_some_and(|weights| weights.is_missed())
    }

    #[test]
    fn an_engine_has_an_update_only_with_all_of_its_parts() {
        for (calls, pause, expected) in [
            ("W-a!", None, true),
            ("W-a! W-b", None, false),
            ("P1a! P1b", None, true),
            ("P1a! P1b P1a", None, false),
            ("P1a! P1b! P1a", None, true),
            ("P1a! P2a", None, false),
            ("P-a! P-b E1c", Some(1), true),
            ("P-a E1c! E1c", Some(1), false),
            ("W1a! N1b", None, true),
            ("W1a N2b!", None, false),
        ] {
            assert_eq!(is_missed(calls, pause), expected, "{calls}");
        }
    }
}
