//! Evaluates a compiled expression, once or for each worker.

use std::sync::Arc;

use cel::common::types::{CelBool, CelInt, CelNull};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{Context, Env, ExecutionError, IdedExpr};
use pointsman_sdk::{Request, Workers};

use crate::inputs::{Call, Input};
use crate::types::Type;
use crate::values::{Boxed, as_number, as_text, is_null};

/// The variable that has the position of the worker in question.
pub const WORKER: &str = "worker";

/// A variable of the compiled expression, called `@` and its position. It is filled once, however many workers there are.
pub enum Slot {
    Constant(Boxed),
    /// The arguments use only earlier slots.
    Input(Input, Vec<IdedExpr>),
    /// A part of the expression that is the same for every worker. Likewise.
    Shared(IdedExpr),
}

pub struct Expression {
    /// The name of the setting, and its text.
    pub setting: String,
    pub source: String,
    pub ty: Type,
    pub root: IdedExpr,
    pub slots: Vec<Slot>,
    pub env: Arc<Env>,
}

/// A slot that could not be filled is an error only if it is used.
type Filled<'a> = Result<CowVal<'a, 'static>, String>;

struct Variables<'a> {
    slots: &'a [Filled<'a>],
    worker: CelInt,
}

impl Variables<'_> {
    fn slot(&self, name: &str) -> Option<&Filled<'_>> {
        self.slots.get(name.strip_prefix('@')?.parse::<usize>().ok()?)
    }
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if name == WORKER {
            return Some(CowVal::Borrowed(&self.worker));
        }
        Some(CowVal::Borrowed(&**self.slot(name)?.as_ref().ok()?))
    }
}

impl Expression {
    /// `read` is given the value.
    pub fn once<T>(&self, request: &Request, workers: &Workers, read: Read<T>) -> Result<T, String> {
        self.evaluate(&self.root, &self.fill(request, workers), 0, read).map_err(|cause| self.blame(&cause))
    }

    pub fn for_each_worker<T>(&self, request: &Request, workers: &Workers, read: Read<T>) -> Result<Vec<T>, String> {
        let slots = self.fill(request, workers);
        let values = (0..workers.count()).map(|worker| self.evaluate(&self.root, &slots, worker, read));
        values.collect::<Result<_, _>>().map_err(|cause| self.blame(&cause))
    }

    fn blame(&self, cause: &str) -> String {
        format!("`{}`: {cause}", self.setting)
    }

    fn fill<'a>(&'a self, request: &Request, workers: &Workers) -> Vec<Filled<'a>> {
        let mut filled = Vec::with_capacity(self.slots.len());
        for slot in &self.slots {
            let value = match slot {
                Slot::Constant(value) => Ok(CowVal::Borrowed(&**value)),
                Slot::Input(input, args) => self.fetch(input, args, &filled, request, workers).map(CowVal::Owned),
                Slot::Shared(part) => self.evaluate(part, &filled, 0, owned).map(CowVal::Owned),
            };
            filled.push(value);
        }
        filled
    }

    fn fetch(
        &self,
        input: &Input,
        params: &[IdedExpr],
        slots: &[Filled<'_>],
        request: &Request,
        workers: &Workers,
    ) -> Result<Boxed, String> {
        let mut args = Vec::with_capacity(params.len());
        for (param, ty) in params.iter().zip(input.params) {
            let arg = match &param.expr {
                cel::common::ast::Expr::Literal(literal) => literal.to_val(),
                _ => CowVal::Owned(self.evaluate(param, slots, 0, owned)?),
            };
            if is_null(&*arg) {
                return Ok(Box::new(CelNull));
            }
            if !(if *ty == Type::Text { as_text(&*arg).is_some() } else { as_number(&*arg).is_some() }) {
                return Err(format!("`{}` needs {ty}", input.name));
            }
            args.push(arg);
        }
        (input.fetch)(&Call { request, workers, args: &args })
    }

    fn evaluate<T>(&self, expr: &IdedExpr, slots: &[Filled<'_>], worker: u32, read: Read<T>) -> Result<T, String> {
        let variables = Variables { slots, worker: i64::from(worker).into() };
        let mut context = Context::with_env(self.env.clone());
        context.set_variable_resolver(&variables);
        let value = cel::Value::resolve_val(expr, &context);
        read(&*value.map_err(|error| describe(&error, &variables))?)
    }
}

/// The crate's own messages quote values, which may be a client's prompt.
fn describe(error: &ExecutionError, variables: &Variables<'_>) -> String {
    match error {
        ExecutionError::UndeclaredReference(name) if let Some(Err(cause)) = variables.slot(name) => cause.clone(),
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

/// Turns a value into what a setting needs.
pub type Read<T> = fn(&dyn Val) -> Result<T, String>;

fn unexpected(value: &dyn Val, wanted: &Type) -> String {
    format!("it must give {wanted}, and has given the type {}", value.get_type().name())
}

fn owned(value: &dyn Val) -> Result<Boxed, String> {
    cel::Value::try_from(value).and_then(Boxed::try_from).map_err(|_| unexpected(value, &Type::Any))
}

pub fn truth(value: &dyn Val) -> Result<bool, String> {
    value.downcast_ref::<CelBool>().map(|truth| *truth.inner()).ok_or_else(|| unexpected(value, &Type::Bool))
}

pub fn number(value: &dyn Val) -> Result<Option<f64>, String> {
    match as_number(value) {
        Some(number) if number.is_nan() => Err("it has given NaN, as 0 / 0 does".to_owned()),
        None if !is_null(value) => Err(unexpected(value, &Type::Number)),
        number => Ok(number),
    }
}

pub fn text(value: &dyn Val) -> Result<Option<String>, String> {
    match as_text(value) {
        None if !is_null(value) => Err(unexpected(value, &Type::Text)),
        text => Ok(text.map(str::to_owned)),
    }
}
