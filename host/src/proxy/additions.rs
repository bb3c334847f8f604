//! What the gateway adds to a request for one worker: its rank, its tenant's cache salt, and its priority.

use http::{HeaderMap, HeaderValue};
use pointsman_core::fleet::Worker;
use pointsman_core::policy::Effects;
use pointsman_protocol::engines::sglang;
use pointsman_protocol::paths;
use pointsman_protocol::prompt::{Prompt, Route};
use pointsman_protocol::salt::SALT_FIELD;
use pointsman_protocol::stored::STREAM_HEADER;

use super::headers::RANK;
use crate::pipeline::Job;

type Field = &'static [&'static str];

const PRIORITY_FIELD: Field = &["priority"];

/// Two workers with equal additions can be sent the very same request.
#[derive(Default, PartialEq)]
pub struct Additions {
    rank: Option<u32>,
    /// Empty when a handoff sets the ranks.
    pub rank_fields: &'static [Field],
    salt_field: Option<Field>,
    /// A client's header to remove, because the engine would take it for the salt.
    salt_header: Option<&'static str>,
    /// On the engine's own scale.
    priority: Option<i64>,
    priority_field: Option<Field>,
    priority_header: Option<&'static str>,
    /// The request names a session, or a stream, and this engine would keep something under that name.
    pub has_radix_sessions: bool,
    pub resumes_stream: bool,
}

impl Additions {
    /// A restricted client's own priority does not reach the engine.
    pub fn new(job: &Job, worker: &Worker) -> Self {
        let request = &job.request;
        let api = job.route;
        let rank = worker.rank();
        if api == Route::Other {
            return Self { rank, ..Self::default() };
        }
        let dialect = worker.engine.likely_dialect();
        let features = worker.engine.features();
        let rank_fields = match api {
            _ if rank.is_none() => &[],
            Route::Generate => sglang::SGLANG.rank_fields,
            Route::OtherPrompt => &[],
            _ => worker.engine.dialect().rank_fields,
        };
        let route = || dialect.routes.inference_at(&paths::canonical(request.uri.path()));

        let salt_field = match features.generate_salt_field {
            _ if request.prompt.cache_group().is_none() => None,
            Some(field) if api == Route::Generate => Some(field),
            _ => route().and_then(|route| route.salt_field),
        };

        let priority = request.caller.priority;
        let keeps_clients_priority = || !job.is_restricted && request.prompt.has_key(PRIORITY_FIELD[0]);
        let scale =
            features.priorities.filter(|scale| priority != 0 || (scale.is_required && !keeps_clients_priority()));
        let takes_priority_field = scale.is_some() && route().is_some_and(|route| route.takes_priority);
        Self {
            rank,
            rank_fields,
            salt_field,
            salt_header: salt_field.and(dialect.salt_header),
            priority: scale.map(|scale| scale.number(priority)),
            priority_field: takes_priority_field.then_some(PRIORITY_FIELD),
            priority_header: scale.and(dialect.priority_header),
            has_radix_sessions: features.has_radix_sessions && request.prompt.session().is_some(),
            resumes_stream: request.prompt.cache_group().is_some()
                && dialect.routes.resumes_streams()
                && request.headers.contains_key(STREAM_HEADER),
        }
    }

    /// The priority field and its JSON. A rule's edit overrides this field, but not those of [`Self::fields`].
    pub fn priority_field(&self) -> Option<(Field, String)> {
        self.priority_field.zip(self.priority).map(|(field, number)| (field, number.to_string()))
    }

    /// The rank and the salt, each with its JSON.
    pub fn fields(&self, prompt: &Prompt) -> Vec<(Field, String)> {
        let mut fields = Vec::new();
        if let Some(rank) = self.rank {
            fields.extend(self.rank_fields.iter().map(|field| (*field, rank.to_string())));
        }
        if prompt.cache_group().is_some() {
            // Even an engine that is not known to read a salt never gets one that a client chose.
            let has_clients_salt = self.salt_field != Some(SALT_FIELD) && prompt.has_key(SALT_FIELD[0]);
            let salted = [self.salt_field, has_clients_salt.then_some(SALT_FIELD)].into_iter().flatten();
            fields.extend(salted.filter_map(|field| Some((field, prompt.salt_json(field)?))));
        }
        fields
    }

    pub fn set_headers(&self, effects: Option<&Effects>, headers: &mut HeaderMap) {
        if let Some((name, number)) = self.priority_header.zip(self.priority) {
            headers.insert(name, HeaderValue::from(number));
        }
        if let Some(effects) = effects {
            effects.edit_headers(headers);
        }
        if let Some(rank) = self.rank {
            headers.insert(RANK, HeaderValue::from(rank));
        }
        if let Some(name) = self.salt_header {
            headers.remove(name);
        }
    }
}
