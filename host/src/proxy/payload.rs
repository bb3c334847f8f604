//! The body that a worker is sent: the client's own, with the edits that this worker needs.

use bytes::Bytes;
use pointsman_core::types::Share;
use pointsman_protocol::continuation::Plan;
use pointsman_protocol::prompt::{Edit, Route};
use pointsman_protocol::reply::UsageRequest;
use pointsman_protocol::salt::MEDIA_NAME_FIELDS;
use pointsman_protocol::stored::{ID_FIELD, OWNER_FIELD, SESSION_FIELD, session_fields};
use pointsman_protocol::{paths, reserved};

use super::additions::Additions;
use super::state::Proxy;
use crate::pipeline::{Job, Target, renamed_form};

#[derive(Default)]
pub struct Payload {
    /// None for the client's own bytes.
    pub edited: Option<Bytes>,
    pub additions: Additions,
    /// See [`Job::reads_reply`].
    pub is_read_here: bool,
}

impl Payload {
    /// For a worker that serves the whole request.
    pub fn whole(proxy: &Proxy, job: &Job, target: &Target) -> Self {
        Self::new(proxy, job, target, Additions::new(job, &target.worker), &[])
    }

    /// For one leg of a handoff.
    pub fn leg(proxy: &Proxy, job: &Job, target: &Target, handoff: &[Edit<'_>]) -> Self {
        let mut additions = Additions::new(job, &target.worker);
        additions.rank_fields = &[];
        Self::new(proxy, job, target, additions, handoff)
    }

    fn new(proxy: &Proxy, job: &Job, target: &Target, additions: Additions, handoff: &[Edit<'_>]) -> Self {
        let prompt = &job.request.prompt;
        let mut before_rules = if job.is_restricted { reserved::removals(prompt) } else { Vec::new() };
        let priority = additions.priority_field();
        before_rules.extend(priority.iter().map(|(field, json)| Edit::Set(field, json)));

        // These edits are applied after the rules' edits, and so override them.
        let mut edits: Vec<Edit<'_>> = target.usage.into_iter().flat_map(UsageRequest::edits).collect();
        edits.extend(target.plan.and_then(Plan::edit));
        if target.effects().is_some() {
            edits.extend(&job.limits);
        }

        let mut fields = additions.fields(prompt);
        let model = &job.request.model;
        let new_name = model.detour.as_ref().map(|detour| &*detour.target).filter(|name| prompt.model() != Some(name));
        if let Some(name) = new_name {
            fields.push((&["model"], serde_json::Value::from(name).to_string()));
            if prompt.lora_path().is_some() && model.added_adapter().is_none() {
                edits.push(Edit::Remove(&["lora_path"]));
            }
        }
        if job.route == Route::Responses
            && let Some(owner) = job.owner
        {
            // With an id of its own choosing, a tenant could write over another's response.
            edits.push(Edit::Remove(ID_FIELD));
            if prompt.stores_response() {
                fields.push((OWNER_FIELD, format!("\"{}\"", owner.text())));
            }
        }
        edits.extend(fields.iter().map(|(field, json)| Edit::Set(field, json)));

        let names_media = || MEDIA_NAME_FIELDS.iter().any(|field| prompt.document().root().has_path(field));
        let salt = prompt.cache_group().filter(|_| names_media()).map(|group| group.salt(b""));
        edits.extend(salt.iter().flat_map(|salt| MEDIA_NAME_FIELDS.map(|field| Edit::Prefix(field, salt))));
        if !job.session_prefix.is_empty() {
            let named = session_fields(&paths::canonical(job.request.uri.path())).iter().copied();
            let tag = additions.has_radix_sessions.then_some(SESSION_FIELD);
            edits.extend(named.chain(tag).map(|field| Edit::Prefix(field, &job.session_prefix)));
        }
        edits.extend(handoff);

        let splice = |by_rules: &[Edit<'_>]| {
            let all = [&before_rules, by_rules, &edits];
            if all.iter().all(|edits| edits.is_empty()) { None } else { prompt.splice(&all.concat()) }
        };
        let edited = match (target.effects(), job.name_in_form.as_deref().zip(new_name)) {
            (_, Some((old, new))) => renamed_form(&job.request.headers, &job.body, old, new).map(Bytes::from),
            (Some(effects), None) => effects.with_body_edits(prompt, splice),
            (None, None) => splice(&[]),
        };
        let counted = edited.map(|bytes| {
            let mut share = proxy.pipeline.buffered.empty_share(job.request.caller.account());
            share.overdraw(bytes.len());
            counted(share, bytes)
        });
        Self { edited: counted, additions, is_read_here: job.reads_reply || target.usage.is_some() }
    }
}

/// Bytes that keep their share of a budget for as long as any clone of them lives, on whichever thread.
pub fn counted(share: Share, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
    struct Counted<T>(T, #[allow(dead_code, reason = "it is held for its drop")] Share);

    impl<T: AsRef<[u8]>> AsRef<[u8]> for Counted<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_ref()
        }
    }

    Bytes::from_owner(Counted(bytes, share))
}
