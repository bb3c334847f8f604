//! Evaluates a compiled expression, once or for each worker.

use std::sync::Arc;

use cel::{Context, Env, ExecutionError, IdedExpr};
use pointsman_sdk::{Request, Workers};

use crate::fast_path::FastPath;
use crate::inputs::{Call, Fetch, Input, MAX_PARAMS};
use crate::slots::{Filled, Variables, position_of};
use crate::types::Type;
use crate::values::{OwnedValue, Value};

pub struct Expression {
    /// The name of the setting that the expression came from.
    pub setting: String,
    pub source: String,
    pub ty: Type,
    pub root: Part,
    pub slots: Vec<Slot>,
    pub env: Arc<Env>,
}

/// How a variable gets its value. A slot can read only earlier slots.
pub enum Slot {
    Constant(OwnedValue),
    /// An input, whose arguments are in the slots at `arg_slots`.
    Input {
        input: Input,
        arg_slots: Vec<usize>,
    },
    /// An input with a value for each worker. The variable reads the current worker's entry.
    Column {
        input: Input,
        arg_slots: Vec<usize>,
    },
    /// A subexpression that is the same for every worker, and so is evaluated once.
    Invariant(Part),
}

impl Slot {
    pub fn of(expr: IdedExpr) -> Self {
        match Part::from(expr) {
            Part { fast_path: Some(FastPath::Constant(owned)), .. } => Self::Constant(owned),
            part => Self::Invariant(part),
        }
    }
}

/// An expression or a subexpression, ready to be evaluated.
pub struct Part {
    expr: IdedExpr,
    pub fast_path: Option<FastPath>,
}

impl From<IdedExpr> for Part {
    fn from(expr: IdedExpr) -> Self {
        Self { fast_path: FastPath::of(&expr), expr }
    }
}

/// Turns a value into what a setting needs.
pub trait Read<T>: Fn(Value<'_>) -> Result<T, String> {}

impl<T, F: Fn(Value<'_>) -> Result<T, String>> Read<T> for F {}

impl Expression {
    pub fn once<T>(&self, request: &Request, workers: &Workers, read: impl Read<T>) -> Result<T, String> {
        let slots = self.fill(request, workers);
        self.evaluate(&self.root, &Variables::new(&slots, 0), &read).map_err(|cause| self.with_setting_name(&cause))
    }

    pub fn for_each_worker<T>(
        &self,
        request: &Request,
        workers: &Workers,
        read: impl Read<T>,
    ) -> Result<Vec<T>, String> {
        let slots = self.fill(request, workers);
        let count = workers.count();
        let mut values = Vec::with_capacity(count as usize);
        for worker in 0..count {
            let value = self.evaluate(&self.root, &Variables::new(&slots, worker), &read);
            values.push(value.map_err(|cause| self.with_setting_name(&cause))?);
        }
        Ok(values)
    }

    fn with_setting_name(&self, cause: &str) -> String {
        format!("`{}`: {cause}", self.setting)
    }

    /// Fills each slot once for this request.
    fn fill<'a>(&'a self, request: &Request, workers: &Workers) -> Vec<Filled<'a>> {
        let mut slots = Vec::with_capacity(self.slots.len());
        for slot in &self.slots {
            let earlier = Variables::new(&slots, 0);
            let filled = match slot {
                Slot::Constant(owned) => Ok(Filled::Constant(owned)),
                Slot::Invariant(part) => self.evaluate(part, &earlier, &OwnedValue::of).map(Filled::One),
                Slot::Input { input, arg_slots } => {
                    fetch(input, arg_slots, &earlier, request, workers).map(Filled::with_column_as_list)
                }
                Slot::Column { input, arg_slots } => fetch(input, arg_slots, &earlier, request, workers),
            };
            slots.push(filled.unwrap_or_else(Filled::Failed));
        }
        slots
    }

    fn evaluate<T>(&self, part: &Part, variables: &Variables<'_>, read: &impl Read<T>) -> Result<T, String> {
        match part.fast_path.as_ref().and_then(|fast_path| fast_path.evaluate(variables)) {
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

/// Asks the gateway for an input. If an argument is absent, so is the result.
fn fetch(
    input: &Input,
    arg_slots: &[usize],
    earlier: &Variables<'_>,
    request: &Request,
    workers: &Workers,
) -> Result<Filled<'static>, String> {
    let mut call = Call { request, workers, args: [Value::Null; MAX_PARAMS] };
    for ((position, ty), arg) in arg_slots.iter().zip(input.params).zip(&mut call.args) {
        *arg = earlier.get(*position)?.value();
        match (*arg, ty) {
            (Value::Null, _) => return Ok(Filled::One(OwnedValue::Null)),
            (Value::Text(_), Type::Text) | (Value::Number(_), Type::Number) => {}
            _ => return Err(format!("`{}` needs {ty}", input.name)),
        }
    }

    match &input.fetch {
        Fetch::One(fetch) => fetch(&call).map(Filled::One),
        Fetch::Column(fetch) => fetch(&call).map(Filled::Column),
    }
}

/// Describes an error without quoting any value, which may be a client's prompt. The `cel` crate's messages do quote.
fn describe(error: &ExecutionError, variables: &Variables<'_>) -> String {
    match error {
        // To the interpreter, a slot that could not be filled is an undeclared variable.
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
