//! Checks and rewrites calls of functions and methods.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, ListExpr};
use regex::Regex;

use super::Rewriter;
use super::members::{NamedInput, Path};
use super::mistake::{Checked, Mistake, check_count, expect};
use super::term::{Term, call, node};
use crate::expression::Slot;
use crate::functions::{self, Function, GREATEST, LEAST, MATCHES, NUMBER, Pattern, Shape};
use crate::inputs::{Input, Owner};
use crate::types::Type;
use crate::values::OwnedValue;

/// The methods that are not in [`functions::ALL`]: three that this file rewrites, and the macros.
const OTHER_METHODS: [&str; 8] = ["matches", "orValue", "hasValue", "all", "exists", "exists_one", "map", "filter"];

impl<'c> Rewriter<'c> {
    pub(super) fn call(
        &mut self,
        parsed: &IdedExpr,
        CallExpr { func_name: name, target, args }: &CallExpr,
    ) -> Checked<Term> {
        let Some(target) = target else {
            return match (name.as_str(), &args[..]) {
                // The parser expands the macros `math.least` and `math.greatest` to the names with `@`.
                ("min" | "math.@min", _) => self.extreme(LEAST, args),
                ("max" | "math.@max", _) => self.extreme(GREATEST, args),
                ("matches", [text, pattern]) => {
                    let owner = self.path(text)?;
                    self.matches(text, owner, pattern)
                }
                _ => self.function(parsed, name, None, args),
            };
        };
        if matches!(&target.expr, Expr::Ident(namespace) if namespace == "math") {
            return self.function(parsed, &format!("math.{name}"), None, args);
        }

        let owner = self.path(target)?;
        match (name.as_str(), &args[..]) {
            ("hasValue", []) => self.presence(target, owner),
            _ if owner.is_owner() && name != "size" => {
                let NamedInput { input, worker } = self.input_named(parsed, owner, name)?;
                let args = args.iter().map(|arg| self.argument(arg)).collect::<Checked<_>>()?;
                self.input(parsed, input, worker, args)
            }
            ("orValue", [default]) => {
                let value = self.value_of(target, owner)?;
                let default = self.typed(default, &value.ty)?;
                Ok(value.or(default))
            }
            ("matches", [pattern]) => self.matches(target, owner, pattern),
            _ => {
                let receiver = self.value_of(target, owner)?;
                self.function(parsed, name, Some(receiver), args)
            }
        }
    }

    /// Rewrites `min` or `max`, which take several numbers or one list.
    fn extreme(&mut self, function: &str, args: &[IdedExpr]) -> Checked<Term> {
        let numbers = match args {
            [list] => self.typed(list, &Type::list(Type::Number))?,
            _ => {
                let numbers = args.iter().map(|arg| Ok(self.typed(arg, &Type::Number)?.or_null()));
                Term::new(node(Expr::List(ListExpr::new(numbers.collect::<Checked<_>>()?))), Type::Any)
            }
        };
        Ok(Term { is_nullable: true, ..Term::combine([numbers], Type::Number, |args| call(function, args)) })
    }

    /// Compiles the pattern now, so that no request pays for that.
    fn matches(&mut self, target: &IdedExpr, owner: Path<'c>, pattern: &IdedExpr) -> Checked<Term> {
        let text = self.value_of(target, owner)?;
        expect(target, &text.ty, &Type::Text)?;
        let regex = match self.term(pattern)?.as_literal() {
            Some(source) => Regex::new(source).map_err(|cause| Mistake::new(pattern, cause.to_string()))?,
            None => return Err(Mistake::new(pattern, "a pattern must be written out, here or in `data`")),
        };
        let pattern = Term::new(self.slot(Slot::Constant(OwnedValue::Other(Box::new(Pattern(regex))))), Type::Any);
        Ok(Term::combine([text, pattern], Type::Bool, |args| call(MATCHES, args)))
    }

    /// Rewrites a call of one of [`functions::ALL`], or of a global input such as `now_ms()`.
    fn function(&mut self, parsed: &IdedExpr, name: &str, receiver: Option<Term>, args: &[IdedExpr]) -> Checked<Term> {
        let is_method = receiver.is_some();
        if !is_method && let Some(input) = self.global_inputs().find(|input| input.name == name) {
            check_count(parsed, name, args.len(), 0..=0)?;
            return self.input(parsed, input, None, Vec::new());
        }

        let Some(function) = known_functions(is_method).find(|function| function.name == name) else {
            return Err(if is_method { unknown_method(parsed, name) } else { self.unknown_function(parsed, name) });
        };

        let before_dot = usize::from(is_method);
        check_count(parsed, name, args.len(), function.required - before_dot..=function.params.len() - before_dot)?;

        let mut operands = Vec::new();
        if let Some(receiver) = receiver {
            expect(parsed, &receiver.ty, &function.params[0].ty())?;
            operands.push(receiver);
        }
        for (arg, param) in args.iter().zip(&function.params[before_dot..]) {
            operands.push(self.typed(arg, &param.ty())?);
        }
        Ok(Term::combine(operands, function.result.ty(), |args| apply(function, args)))
    }

    fn global_inputs(&self) -> impl Iterator<Item = &'c Input> + use<'c> {
        self.compiler.inputs.iter().filter(|input| input.owner == Owner::Global)
    }

    fn unknown_function(&self, parsed: &IdedExpr, name: &str) -> Mistake {
        let functions = known_functions(false).map(|function| function.name);
        let inputs = self.global_inputs().map(|input| input.name);
        Mistake::unknown(parsed, "there is no function", name, functions.chain(inputs).chain(["has", "min", "max"]))
    }
}

fn known_functions(is_method: bool) -> impl Iterator<Item = &'static Function> {
    functions::ALL.iter().filter(move |function| function.is_method == is_method)
}

fn unknown_method(parsed: &IdedExpr, name: &str) -> Mistake {
    if OTHER_METHODS.contains(&name) {
        return Mistake::new(parsed, format!("`{name}` has the wrong number of arguments"));
    }
    let methods = known_functions(true).map(|method| method.name);
    Mistake::unknown(parsed, "there is no method", name, methods.chain(OTHER_METHODS))
}

/// Builds the call, and converts between the expression's `double`s and the `int`s of the `cel` crate's functions.
fn apply(function: &Function, args: Vec<IdedExpr>) -> IdedExpr {
    let convert = |(arg, param): (IdedExpr, &Shape)| if *param == Shape::Whole { call("int", [arg]) } else { arg };
    let mut args = args.into_iter().zip(function.params).map(convert);
    let target = if function.is_method { args.next().map(Box::new) } else { None };
    let result = node(Expr::Call(CallExpr { func_name: function.name.to_owned(), target, args: args.collect() }));
    if function.result == Shape::Whole { call(NUMBER, [result]) } else { result }
}
