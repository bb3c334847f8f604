//! All that an expression can ask the gateway, under the names that Python has for the WIT's methods.

use std::rc::Rc;

use pointsman_sdk::{Request, Workers, now_ms, random};

use crate::json::{Lists, from_json};
use crate::types::Type::{self, Number, Text};
use crate::values::{Fetched, Held, Position, Value};

pub const MAX_PARAMS: usize = 4;
/// The gateway cuts a member of the body or a prompt short at this many bytes, characters or tokens.
const CUT_AT: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Request,
    /// It has one value for all workers, and is a member of both `workers` and `worker`.
    Workers,
    /// It is fetched as a list, with a value for each.
    Worker,
    /// It is a function.
    Nobody,
}

/// What an input is fetched with. The arguments have their types, and those that are left out are null.
pub struct Call<'a> {
    pub request: &'a Request,
    pub workers: &'a Workers,
    pub args: [Value<'a>; MAX_PARAMS],
}

#[derive(Clone)]
pub struct Input {
    pub owner: Owner,
    pub name: &'static str,
    pub params: &'static [Type],
    /// The other parameters can be left out.
    pub required: usize,
    /// What its first parameter can be, if that is not open.
    pub choices: &'static [&'static str],
    pub ty: Type,
    pub is_nullable: bool,
    pub fetch: Fetch,
}

#[derive(Clone)]
pub enum Fetch {
    One(Fetcher<Held>),
    Column(Fetcher<Vec<Held>>),
}

type Fetcher<T> = Rc<dyn Fn(&Call<'_>) -> Result<T, String>>;

impl Call<'_> {
    fn text(&self, at: usize) -> &str {
        if let Value::Text(text) = self.args[at] { text } else { "" }
    }

    /// Infinite if it is left out.
    fn number(&self, at: usize) -> f64 {
        self.args[at].as_number().unwrap_or(f64::INFINITY)
    }

    fn field(&self) -> Result<Held, String> {
        let Some(text) = self.request.long_field(self.text(0), u32::MAX) else { return Ok(Held::Null) };
        if text.len() >= CUT_AT {
            return Err("a member of the body has 16 MiB or more".to_owned());
        }
        let json = text.parse().map_err(|_| "a member of the body is not strict JSON, or is nested too deeply")?;
        Ok(from_json(&json, Lists::Ordered))
    }

    /// The start of the prompt must not pass for more of it.
    fn uncut<T: Fetched>(&self, prompt: T, length: fn(&T) -> usize) -> Result<Held, String> {
        if self.number(0) > CUT_AT as f64 && length(&prompt) >= CUT_AT {
            return Err("the prompt has 16 MiB or more; ask for its start, as in request.text(1000)".to_owned());
        }
        Ok(prompt.held())
    }

    fn gauge(&self) -> Vec<Option<f64>> {
        let values = self.workers.gauge(self.text(0), self.number(1));
        values.into_iter().map(|value| value.is_finite().then_some(value)).collect()
    }

    fn is_at(&self, position: Option<u32>) -> Vec<bool> {
        (0..self.workers.count()).map(|at| position == Some(at)).collect()
    }
}

impl Input {
    fn new<T: Fetched>(owner: Owner, name: &'static str, fetch: fn(&Call<'_>) -> T) -> Self {
        Self::giving::<T>(owner, name, Fetch::One(Rc::new(move |call| Ok(fetch(call).held()))))
    }

    fn giving<T: Fetched>(owner: Owner, name: &'static str, fetch: Fetch) -> Self {
        Self { owner, name, params: &[], required: 0, choices: &[], ty: T::ty(), is_nullable: T::IS_NULLABLE, fetch }
    }

    fn takes(self, params: &'static [Type]) -> Self {
        Self { params, required: params.len(), ..self }
    }

    fn last_is_optional(self) -> Self {
        Self { required: self.required - 1, ..self }
    }

    fn takes_one_of(self, choices: &'static [&'static str]) -> Self {
        Self { choices, ..self.takes(&[Text]) }
    }

    /// Then `labels.zone` and `labels["zone"]` mean `labels("zone")`.
    pub fn is_keyed(&self) -> bool {
        self.required == 1 && self.params[0] == Text
    }

    /// For `request.body`, whose members are fetched one by one.
    pub fn field() -> Self {
        Self { ty: Type::Any, ..fallible::<Option<String>>("field", |call| call.field()).takes(&[Text]) }
    }

    /// Whether the body has a member, however long, that is not null.
    pub fn has_field() -> Self {
        let has = |call: &Call<'_>| call.request.long_field(call.text(0), 4).is_some_and(|start| start != "null");
        of_request("has", has).takes(&[Text])
    }

    /// What `worker.labels.zone == "a"` becomes, since that needs no copy of each worker's label.
    pub fn label_is() -> Self {
        of_worker("label_is", |call| call.workers.label_is(call.text(0), call.text(1))).takes(&[Text, Text])
    }

    /// `workers` as a list.
    pub fn positions() -> Self {
        of_workers("workers", |call| Vec::from_iter((0..call.workers.count()).map(Position)))
    }
}

fn of_request<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> T) -> Input {
    Input::new(Owner::Request, name, fetch)
}

/// One of the request's, which gives a `T`.
fn fallible<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> Result<Held, String>) -> Input {
    Input::giving::<T>(Owner::Request, name, Fetch::One(Rc::new(fetch)))
}

fn of_workers<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> T) -> Input {
    Input::new(Owner::Workers, name, fetch)
}

fn of_worker<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> Vec<T>) -> Input {
    let column = move |call: &Call<'_>| Ok(fetch(call).into_iter().map(T::held).collect());
    Input::giving::<T>(Owner::Worker, name, Fetch::Column(Rc::new(column)))
}

/// Those that have no parameter, and are just what the method of that name gives.
macro_rules! plain {
    ($input:ident, $handle:ident: $($name:ident)*) => {
        [$($input(stringify!($name), |call| call.$handle.$name())),*]
    };
}

pub fn all() -> Vec<Input> {
    let mut all = vec![
        of_request("header", |call| call.request.header(call.text(0))).takes(&[Text]),
        of_request("headers", |call| call.request.header(call.text(0))).takes(&[Text]),
        Input::field(),
        fallible::<String>("text", |call| call.uncut(call.request.text(call.number(0) as u32), String::len))
            .takes(&[Number])
            .last_is_optional(),
        fallible::<Vec<u32>>("tokens", |call| call.uncut(call.request.tokens(call.number(0) as u32), Vec::len))
            .takes(&[Number])
            .last_is_optional(),
        of_request("media", |call| call.request.media(call.text(0))).takes_one_of(&["image", "audio", "video"]),
        of_request("tenant_limit", |call| call.request.tenant_limit(call.text(0))).takes_one_of(&[
            "requests_per_minute",
            "tokens_per_minute",
            "tokens_per_day",
        ]),
        of_request("may_use_model", |call| call.request.may_use_model(call.text(0))).takes(&[Text]),
        of_request("counter", |call| call.request.counter(call.text(0), call.text(1), call.number(2)))
            .takes(&[Text, Text, Number]),
        of_request("counter_unheard", |call| call.request.counter_unheard(call.text(0), call.text(1), call.number(2)))
            .takes(&[Text, Text, Number]),
        of_request("counter_wait_ms", |call| {
            call.request.counter_wait_ms(call.text(0), call.text(1), call.number(2), call.number(3))
        })
        .takes(&[Text, Text, Number, Number]),
        of_workers("highest_gauge", |call| call.workers.highest_gauge(call.text(0))).takes(&[Text]),
        of_workers("prefill_worker_label", |call| call.workers.prefill_worker_label(call.text(0))).takes(&[Text]),
        of_workers("waiting_workers", |call| Vec::from_iter(call.workers.waiting_workers().into_iter().map(Position))),
        of_worker("id", |call| call.workers.ids()),
        of_worker("weight", |call| call.workers.weights()),
        of_worker("label", |call| call.workers.label(call.text(0))).takes(&[Text]),
        of_worker("labels", |call| call.workers.label(call.text(0))).takes(&[Text]),
        Input::label_is(),
        of_worker("label_equals", |call| call.workers.label_equals(call.text(0), call.text(1))).takes(&[Text, Text]),
        of_worker("gauge", |call| call.gauge()).takes(&[Text, Number]).last_is_optional(),
        of_worker("session_home", |call| call.is_at(call.workers.session_home())),
        of_worker("inferred_home", |call| call.is_at(call.workers.inferred_home())),
        of_worker("penalty_ms", |call| {
            call.workers.penalty_ms().unwrap_or_else(|| vec![0.0; call.workers.count() as usize])
        }),
        Input::new(Owner::Nobody, "random", |_| random()),
        Input::new(Owner::Nobody, "now_ms", |_| now_ms()),
    ];
    all.extend(plain!(of_request, request:
        id ticket path model adapter session prompt_tokens max_output_tokens held_ms can_hold others_held hold_left_ms
        tenant priority tenant_weight tenant_max_in_flight tenant_in_flight tenant_active_tokens tenant_held
        inferred_session session_turns session_in_flight session_pause_ms session_resident_ms session_tokens return_share
    ));
    all.extend(plain!(of_workers, workers:
        count worker_type residency_ms eviction_share waiting_tokens waiting_ms prefill_worker_id
    ));
    all.extend(plain!(of_worker, workers:
        ids weights in_flight prefill_tokens active_tokens prefill_rate prefill_wait_ms adapter_loaded context_length
        cached_tokens sessions kv_capacity resident_sessions resident_tokens yielding_tokens leaving_tokens own_tokens
    ));
    all
}
