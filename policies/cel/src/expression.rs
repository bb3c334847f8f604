//! Evaluates a compiled expression, once or for each worker.

use std::sync::Arc;

use cel::{Context, Env, ExecutionError, IdedExpr};
use pointsman_sdk::{Request, Workers};

use crate::inputs::{Call, Fetch, Input, MAX_PARAMS};
use crate::quick::Quick;
use crate::slots::{Filled, Variables, position_of};
use crate::types::Type;
use crate::values::{Held, Value};

pub struct Expression {
    /// The name of the setting, and its text.
    pub setting: String,
    pub source: String,
    pub ty: Type,
    pub root: Part,
    pub slots: Vec<Slot>,
    pub env: Arc<Env>,
}

/// How a variable is filled. It uses only earlier ones.
pub enum Slot {
    Constant(Held),
    /// With the positions of its arguments.
    Input(Input, Vec<usize>),
    /// Likewise, but the variable is only the entry of the worker in question.
    Column(Input, Vec<usize>),
    /// It is the same for every worker.
    Shared(Part),
}

impl Slot {
    pub fn of(expr: IdedExpr) -> Self {
        match Part::from(expr) {
            Part { quick: Some(Quick::Constant(held)), .. } => Self::Constant(held),
            part => Self::Shared(part),
        }
    }
}

pub struct Part {
    expr: IdedExpr,
    pub quick: Option<Quick>,
}

impl From<IdedExpr> for Part {
    fn from(expr: IdedExpr) -> Self {
        Self { quick: Quick::of(&expr), expr }
    }
}

/// Turns a value into what a setting needs.
pub trait Read<T>: Fn(Value<'_>) -> Result<T, String> {}

impl<T, F: Fn(Value<'_>) -> Result<T, String>> Read<T> for F {}

impl Expression {
    pub fn once<T>(&self, request: &Request, workers: &Workers, read: impl Read<T>) -> Result<T, String> {
        let slots = self.fill(request, workers);
        self.evaluate(&self.root, &Variables::new(&slots, 0), &read).map_err(|cause| self.blame(&cause))
    }

    pub fn for_each_worker<T>(
        &self,
        request: &Request,
        workers: &Workers,
        read: impl Read<T>,
    ) -> Result<Vec<T>, String> {
        let (slots, count) = (self.fill(request, workers), workers.count());
        let mut values = Vec::with_capacity(count as usize);
        for worker in 0..count {
            let value = self.evaluate(&self.root, &Variables::new(&slots, worker), &read);
            values.push(value.map_err(|cause| self.blame(&cause))?);
        }
        Ok(values)
    }

    fn blame(&self, cause: &str) -> String {
        format!("`{}`: {cause}", self.setting)
    }

    fn fill<'a>(&'a self, request: &Request, workers: &Workers) -> Vec<Filled<'a>> {
        let mut slots = Vec::with_capacity(self.slots.len());
        for slot in &self.slots {
            let earlier = Variables::new(&slots, 0);
            let filled = match slot {
                Slot::Constant(held) => Ok(Filled::Constant(held)),
                Slot::Shared(part) => self.evaluate(part, &earlier, &Held::of).map(Filled::One),
                Slot::Input(input, args) => {
                    fetch(input, args, &earlier, request, workers).map(Filled::with_column_as_list)
                }
                Slot::Column(input, args) => fetch(input, args, &earlier, request, workers),
            };
            slots.push(filled.unwrap_or_else(Filled::Failed));
        }
        slots
    }

    fn evaluate<T>(&self, part: &Part, variables: &Variables<'_>, read: &impl Read<T>) -> Result<T, String> {
        match part.quick.as_ref().and_then(|quick| quick.evaluate(variables)) {
            Some(value) => read(value),
            None => self.interpret(&part.expr, variables, read),
        }
    }

    fn interpret<T>(&self, expr: &IdedExpr, variables: &Variables<'_>, read: &impl Read<T>) -> Result<T, String> {
        let mut context = Context::with_env(self.env.clone());
        context.set_variable_resolver(variables);
        let value = cel::Value::resolve_val(expr, &context).map_err(|error| describe(&error, variables))?;
        read(Value::of(&*value))
    }
}

/// It is absent if an argument is.
fn fetch(
    input: &Input,
    positions: &[usize],
    earlier: &Variables<'_>,
    request: &Request,
    workers: &Workers,
) -> Result<Filled<'static>, String> {
    let mut call = Call { request, workers, args: [Value::Null; MAX_PARAMS] };
    for ((position, ty), arg) in positions.iter().zip(input.params).zip(&mut call.args) {
        *arg = earlier.get(*position)?.value();
        match (*arg, ty) {
            (Value::Null, _) => return Ok(Filled::One(Held::Null)),
            (Value::Text(_), Type::Text) | (Value::Number(_), Type::Number) => {}
            _ => return Err(format!("`{}` needs {ty}", input.name)),
        }
    }
    match &input.fetch {
        Fetch::One(fetch) => fetch(&call).map(Filled::One),
        Fetch::Column(fetch) => fetch(&call).map(Filled::Column),
    }
}

/// The crate's own messages quote values, which may be a client's prompt.
fn describe(error: &ExecutionError, variables: &Variables<'_>) -> String {
    match error {
        ExecutionError::UndeclaredReference(name)
            if let Some(Err(cause)) = position_of(name).map(|at| variables.get(at)) =>
        {
            cause.to_owned()
        }
        ExecutionError::NoSuchOverload(_) | ExecutionError::UnexpectedType { .. } => error.to_string(),
        ExecutionError::UnsupportedBinaryOperator(operator, left, right) => {
            format!("`{operator}` cannot take the types {} and {}", left.type_of(), right.type_of())
        }
        ExecutionError::FunctionError { function, .. } => {
            format!("`{function}` cannot take the value that it was given")
        }
        _ => "a value does not fit the use that is made of it".to_owned(),
    }
}

fn unexpected(value: Value<'_>, wanted: &Type) -> String {
    value.with_val(|value| format!("it must give {wanted}, and has given the type {}", value.get_type().name()))
}

pub fn truth(value: Value<'_>) -> Result<bool, String> {
    if let Value::Bool(truth) = value { Ok(truth) } else { Err(unexpected(value, &Type::Bool)) }
}

pub fn number(value: Value<'_>) -> Result<Option<f64>, String> {
    match value.as_number() {
        Some(number) if number.is_nan() => Err("it has given NaN, as 0 / 0 does".to_owned()),
        None if !matches!(value, Value::Null) => Err(unexpected(value, &Type::Number)),
        number => Ok(number),
    }
}

pub fn text(value: Value<'_>) -> Result<Option<String>, String> {
    match value {
        Value::Text(text) => Ok(Some(text.to_owned())),
        Value::Null => Ok(None),
        _ => Err(unexpected(value, &Type::Text)),
    }
}
