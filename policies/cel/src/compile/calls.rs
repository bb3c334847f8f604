//! Checks and rewrites calls of functions and methods.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, ListExpr};
use regex::Regex;

use super::Rewriter;
use super::members::Path;
use super::mistake::{Checked, Mistake, check_count, expect};
use super::term::{Term, call, node};
use crate::expression::Slot;
use crate::functions::{self, Function, GREATEST, LEAST, MATCHES, NUMBER, Pattern, Shape};
use crate::inputs::Owner;
use crate::types::Type;
use crate::values::Held;

/// The methods that are not in the table: those of this file, and the macros.
const OTHER_METHODS: [&str; 8] = ["matches", "orValue", "hasValue", "all", "exists", "exists_one", "map", "filter"];

impl<'c> Rewriter<'c> {
    pub(super) fn call(
        &mut self,
        parsed: &IdedExpr,
        CallExpr { func_name: name, target, args }: &CallExpr,
    ) -> Checked<Term> {
        let Some(target) = target else {
            return match (name.as_str(), &args[..]) {
                // The macros `math.least` and `math.greatest` have left the longer names.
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
                let (input, worker) = self.input_named(parsed, owner, name)?;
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

    /// Of several numbers, or of one list.
    fn extreme(&mut self, function: &str, args: &[IdedExpr]) -> Checked<Term> {
        let numbers = match args {
            [list] => self.typed(list, &Type::list(Type::Number))?,
            _ => {
                let numbers = args.iter().map(|arg| Ok(self.typed(arg, &Type::Number)?.or_null()));
                Term::new(node(Expr::List(ListExpr::new(numbers.collect::<Checked<_>>()?))), Type::Any)
            }
        };
        Ok(Term { is_nullable: true, ..Term::of([numbers], Type::Number, |args| call(function, args)) })
    }

    fn matches(&mut self, target: &IdedExpr, owner: Path<'c>, pattern: &IdedExpr) -> Checked<Term> {
        let text = self.value_of(target, owner)?;
        expect(target, &text.ty, &Type::Text)?;
        let regex = match self.term(pattern)?.as_literal() {
            Some(source) => Regex::new(source).map_err(|cause| Mistake::new(pattern, cause.to_string()))?,
            None => return Err(Mistake::new(pattern, "a pattern must be written out, here or in `data`")),
        };
        let pattern = Term::new(self.slot(Slot::Constant(Held::Other(Box::new(Pattern(regex))))), Type::Any);
        Ok(Term::of([text, pattern], Type::Bool, |args| call(MATCHES, args)))
    }

    fn function(&mut self, parsed: &IdedExpr, name: &str, receiver: Option<Term>, args: &[IdedExpr]) -> Checked<Term> {
        let is_method = receiver.is_some();
        let inputs = self.compiler.inputs.iter().filter(|input| input.owner == Owner::Nobody && !is_method);
        if let Some(input) = inputs.clone().find(|input| input.name == name) {
            check_count(parsed, name, args.len(), 0..=0)?;
            return self.input(parsed, input, None, Vec::new());
        }
        let functions = functions::ALL.iter().filter(|function| function.is_method == is_method);
        let Some(function) = functions.clone().find(|function| function.name == name) else {
            if is_method && OTHER_METHODS.contains(&name) {
                return Err(Mistake::new(parsed, format!("`{name}` has the wrong number of arguments")));
            }
            let others = if is_method { &OTHER_METHODS[..] } else { &["has", "min", "max"] };
            let known = functions.map(|function| function.name).chain(inputs.map(|input| input.name));
            let lack = if is_method { "there is no method" } else { "there is no function" };
            return Err(Mistake::unknown(parsed, lack, name, known.chain(others.iter().copied())));
        };

        let before_dot = usize::from(is_method);
        check_count(parsed, name, args.len(), function.required - before_dot..=function.params.len() - before_dot)?;
        let mut operands = Vec::from_iter(receiver);
        if let Some(receiver) = operands.first() {
            expect(parsed, &receiver.ty, &function.params[0].ty())?;
        }
        for (arg, param) in args.iter().zip(&function.params[before_dot..]) {
            operands.push(self.typed(arg, &param.ty())?);
        }
        Ok(Term::of(operands, function.result.ty(), |args| apply(function, args)))
    }
}

/// Converts between the expression's `double`s and the crate's `int`s.
fn apply(function: &Function, args: Vec<IdedExpr>) -> IdedExpr {
    let convert = |(arg, param): (IdedExpr, &Shape)| if *param == Shape::Whole { call("int", [arg]) } else { arg };
    let mut args = args.into_iter().zip(function.params).map(convert);
    let target = if function.is_method { args.next().map(Box::new) } else { None };
    let result = node(Expr::Call(CallExpr { func_name: function.name.to_owned(), target, args: args.collect() }));
    if function.result == Shape::Whole { call(NUMBER, [result]) } else { result }
}
