//! All that an expression can ask the gateway, under the names that Python has for the WIT's methods.

use std::rc::Rc;

use pointsman_sdk::{Request, Workers, now_ms, random};

use crate::json::{Lists, from_json};
use crate::types::Type::{self, Number, Text};
use crate::values::{Fetched, OwnedValue, Position, Value};

pub const MAX_PARAMS: usize = 4;
/// The gateway cuts a member of the body or a prompt short at this many bytes, characters or tokens.
const CUT_AT: usize = 16 << 20;

/// What an input is a member of.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Request,
    /// The input has one value for all workers, and is a member of both `workers` and `worker`.
    AllWorkers,
    /// The input is a member of `worker`. It is fetched as a list, with a value for each worker.
    EachWorker,
    /// The input is a plain function, such as `now_ms()`.
    Global,
}

/// What an input is fetched with. The arguments' types have been checked, and an argument that is left out is null.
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
    /// How many of the parameters must be given. The rest can be left out.
    pub required: usize,
    /// The values that the first parameter can have. Empty if it can have any.
    pub choices: &'static [&'static str],
    pub ty: Type,
    pub is_nullable: bool,
    pub fetch: Fetch,
}

#[derive(Clone)]
pub enum Fetch {
    One(Fetcher<OwnedValue>),
    Column(Fetcher<Vec<OwnedValue>>),
}

type Fetcher<T> = Rc<dyn Fn(&Call<'_>) -> Result<T, String>>;

impl Call<'_> {
    fn text(&self, at: usize) -> &str {
        if let Value::Text(text) = self.args[at] { text } else { "" }
    }

    /// An argument that is left out counts as infinite.
    fn number(&self, at: usize) -> f64 {
        self.args[at].as_number().unwrap_or(f64::INFINITY)
    }

    fn field(&self) -> Result<OwnedValue, String> {
        let Some(text) = self.request.long_field(self.text(0), u32::MAX) else { return Ok(OwnedValue::Null) };
        if text.len() >= CUT_AT {
            return Err("a member of the body has 16 MiB or more".to_owned());
        }
        let json = text.parse().map_err(|_| "a member of the body is not strict JSON, or is nested too deeply")?;
        Ok(from_json(&json, Lists::Ordered))
    }

    /// Fails if the gateway has cut the prompt shorter than was asked for, so that its start is not taken for more.
    fn uncut<T: Fetched>(&self, prompt: T, length: fn(&T) -> usize) -> Result<OwnedValue, String> {
        if self.number(0) > CUT_AT as f64 && length(&prompt) >= CUT_AT {
            return Err("the prompt has 16 MiB or more; ask for its start, as in request.text(1000)".to_owned());
        }
        Ok(prompt.into_value())
    }

    fn gauge(&self) -> Vec<Option<f64>> {
        let values = self.workers.gauge(self.text(0), self.number(1));
        values.into_iter().map(|value| value.is_finite().then_some(value)).collect()
    }

    /// For each worker, whether it is the one at `position`.
    fn is_at(&self, position: Option<u32>) -> Vec<bool> {
        (0..self.workers.count()).map(|at| position == Some(at)).collect()
    }
}

impl Input {
    fn new<T: Fetched>(owner: Owner, name: &'static str, fetch: fn(&Call<'_>) -> T) -> Self {
        Self::giving::<T>(owner, name, Fetch::One(Rc::new(move |call| Ok(fetch(call).into_value()))))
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

    /// Whether the input needs just one text argument. If so, `labels.zone` and `labels["zone"]` mean `labels("zone")`.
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
        of_each_worker("label_is", |call| call.workers.label_is(call.text(0), call.text(1))).takes(&[Text, Text])
    }

    /// `workers` as a list.
    pub fn positions() -> Self {
        of_all_workers("workers", |call| Vec::from_iter((0..call.workers.count()).map(Position)))
    }
}

fn of_request<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> T) -> Input {
    Input::new(Owner::Request, name, fetch)
}

/// An input of the request that gives a `T`, or fails.
fn fallible<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> Result<OwnedValue, String>) -> Input {
    Input::giving::<T>(Owner::Request, name, Fetch::One(Rc::new(fetch)))
}

fn of_all_workers<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> T) -> Input {
    Input::new(Owner::AllWorkers, name, fetch)
}

fn of_each_worker<T: Fetched>(name: &'static str, fetch: fn(&Call<'_>) -> Vec<T>) -> Input {
    let column = move |call: &Call<'_>| Ok(fetch(call).into_iter().map(T::into_value).collect());
    Input::giving::<T>(Owner::EachWorker, name, Fetch::Column(Rc::new(column)))
}

/// Lists inputs that have no parameter, and give just what the SDK's method of the same name gives.
macro_rules! plain {
    ($input:ident, $handle:ident: $($name:ident)*) => {
        [$($input(stringify!($name), |call| call.$handle.$name())),*]
    };
}

pub fn all() -> Vec<Input> {
    let mut all = request_inputs();
    all.extend(worker_inputs());
    all.push(Input::new(Owner::Global, "random", |_| random()));
    all.push(Input::new(Owner::Global, "now_ms", |_| now_ms()));
    all
}

fn request_inputs() -> Vec<Input> {
    let mut inputs = vec![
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
    ];
    inputs.extend(plain!(of_request, request:
        id ticket path model adapter session prompt_tokens max_output_tokens held_ms can_hold others_held hold_left_ms
        tenant priority tenant_weight tenant_max_in_flight tenant_in_flight tenant_active_tokens tenant_held
        inferred_session session_turns session_in_flight session_pause_ms session_resident_ms session_tokens return_share
    ));
    inputs
}

fn worker_inputs() -> Vec<Input> {
    let mut inputs = vec![
        of_all_workers("highest_gauge", |call| call.workers.highest_gauge(call.text(0))).takes(&[Text]),
        of_all_workers("prefill_worker_label", |call| call.workers.prefill_worker_label(call.text(0))).takes(&[Text]),
        of_all_workers("waiting_workers", |call| {
            Vec::from_iter(call.workers.waiting_workers().into_iter().map(Position))
        }),
        of_each_worker("id", |call| call.workers.ids()),
        of_each_worker("weight", |call| call.workers.weights()),
        of_each_worker("label", |call| call.workers.label(call.text(0))).takes(&[Text]),
        of_each_worker("labels", |call| call.workers.label(call.text(0))).takes(&[Text]),
        Input::label_is(),
        of_each_worker("label_equals", |call| call.workers.label_equals(call.text(0), call.text(1)))
            .takes(&[Text, Text]),
        of_each_worker("gauge", |call| call.gauge()).takes(&[Text, Number]).last_is_optional(),
        of_each_worker("session_home", |call| call.is_at(call.workers.session_home())),
        of_each_worker("inferred_home", |call| call.is_at(call.workers.inferred_home())),
        of_each_worker("penalty_ms", |call| {
            call.workers.penalty_ms().unwrap_or_else(|| vec![0.0; call.workers.count() as usize])
        }),
    ];
    inputs.extend(plain!(of_all_workers, workers:
        count worker_type residency_ms eviction_share waiting_tokens waiting_ms prefill_worker_id
    ));
    inputs.extend(plain!(of_each_worker, workers:
        ids weights in_flight prefill_tokens active_tokens prefill_rate prefill_wait_ms adapter_loaded context_length
        cached_tokens sessions kv_capacity resident_sessions resident_tokens yielding_tokens leaving_tokens own_tokens
    ));
    inputs
}
