//! Follows the dots and brackets after `request`, `worker`, `workers` and `data`.

use cel::IdedExpr;
use cel::common::ast::{Expr, LiteralValue};
use serde_json::Value as Json;

use super::Rewriter;
use super::mistake::{Checked, Mistake, check_count, expect};
use super::term::{Term, call};
use crate::expression::Slot;
use crate::functions::AT;
use crate::inputs::{Input, Owner};
use crate::json::{Lists, from_json};
use crate::slots::WORKER;
use crate::types::Type;

/// As far as a name has been followed. Nothing is fetched until it is known which member is wanted.
pub enum Path<'c> {
    Value(Term),
    Request,
    Workers,
    /// An input that lacks its key, such as `request.headers`, and the worker that it is of.
    Keyed(&'c Input, Option<Term>),
    /// A label of that worker, by its name.
    Label(&'c Input, Term, Argument),
    /// A member of the body, by its JSON Pointer.
    Body(String),
    /// A member of `data`, and then the keys that are known only with a request.
    Data(&'c Json, Vec<Term>),
}

/// How an input is used. No two inputs have the same name.
#[derive(PartialEq)]
pub struct Use {
    name: &'static str,
    args: Vec<IdedExpr>,
    is_column: bool,
}

/// An argument of an input.
pub struct Argument {
    pub term: Term,
    pub is_steady: bool,
}

impl<'c> Path<'c> {
    pub fn data(json: &'c Json) -> Self {
        Self::Data(json, Vec::new())
    }

    /// Whether it has inputs as its members.
    pub fn is_owner(&self) -> bool {
        matches!(self, Self::Request | Self::Workers | Self::Value(Term { ty: Type::Worker, .. }))
    }
}

/// A key that is written out, as a step of a JSON Pointer.
fn step(key: &Term) -> Option<String> {
    match &key.expr.expr {
        Expr::Literal(LiteralValue::Double(position)) => Some(position.inner().to_string()),
        _ => key.as_literal().map(|name| name.replace('~', "~0").replace('/', "~1")),
    }
}

fn at(whole: Term, key: Term) -> Term {
    let ty = if let Type::List(item) = &whole.ty { Type::clone(item) } else { Type::Any };
    Term::nullable(call(AT, [whole.or_null(), key.or_null()]), ty)
}

impl<'c> Rewriter<'c> {
    pub(super) fn member(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Term) -> Checked<Path<'c>> {
        self.member_by(parsed, owner, Argument { term: key, is_steady: true })
    }

    pub(super) fn member_by(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Argument) -> Checked<Path<'c>> {
        let written = key.term.as_literal();
        Ok(match owner {
            Path::Request if written == Some("body") => Path::Body(String::new()),
            owner if let Some(name) = written.filter(|_| owner.is_owner()) => {
                let (input, worker) = self.input_named(parsed, owner, name)?;
                if input.is_keyed() {
                    Path::Keyed(input, worker)
                } else {
                    Path::Value(self.input(parsed, input, worker, Vec::new())?)
                }
            }
            Path::Keyed(input, Some(worker)) if matches!(input.name, "label" | "labels") => {
                Path::Label(input, worker, key)
            }
            Path::Keyed(input, worker) => Path::Value(self.input(parsed, input, worker, vec![key])?),
            Path::Body(pointer) if let Some(step) = step(&key.term) => Path::Body(format!("{pointer}/{step}")),
            Path::Data(json, keys) if let Some(step) = step(&key.term).filter(|_| keys.is_empty()) => {
                let member = json.pointer(&format!("/{step}"));
                Path::data(member.ok_or_else(|| lacking(parsed, json, written.unwrap_or(&step)))?)
            }
            Path::Data(json, mut keys) => {
                keys.push(key.term);
                Path::Data(json, keys)
            }
            owner => {
                let whole = self.value_of(parsed, owner)?;
                match &whole.ty {
                    Type::List(_) => expect(parsed, &key.term.ty, &Type::Number)?,
                    ty if ty.item().is_none() => return Err(Mistake::new(parsed, format!("{ty} has no members"))),
                    _ => {}
                }
                Path::Value(at(whole, key.term))
            }
        })
    }

    pub(super) fn has_member(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Term) -> Checked<Term> {
        let member = match (owner, key.as_literal()) {
            (Path::Data(json, keys), Some(name)) if keys.is_empty() && json.get(name).is_none() => {
                Path::Value(Term::absent())
            }
            (owner, _) => self.member(parsed, owner, key)?,
        };
        self.presence(parsed, member)
    }

    pub(super) fn presence(&mut self, parsed: &IdedExpr, path: Path<'c>) -> Checked<Term> {
        match path {
            Path::Body(pointer) => self.of_body(parsed, &Input::has_field(), &pointer),
            path => Ok(self.value_of(parsed, path)?.presence()),
        }
    }

    pub(super) fn value_of(&mut self, parsed: &IdedExpr, path: Path<'c>) -> Checked<Term> {
        match path {
            Path::Value(term) => Ok(term),
            Path::Label(input, worker, name) => self.input(parsed, input, Some(worker), vec![name]),
            Path::Workers => self.input(parsed, &Input::positions(), None, Vec::new()),
            Path::Body(pointer) => self.of_body(parsed, &Input::field(), &pointer),
            Path::Data(json, keys) => Ok(self.of_data(json, keys, Lists::Ordered)),
            Path::Request => Err(Mistake::new(parsed, "name a member of it, as in request.prompt_tokens")),
            Path::Keyed(Input { name, .. }, _) => {
                Err(Mistake::new(parsed, format!("name one, as in {name}[\"name\"]")))
            }
        }
    }

    fn of_body(&mut self, parsed: &IdedExpr, input: &Input, pointer: &str) -> Checked<Term> {
        self.input(parsed, input, None, vec![Argument { term: Term::text(pointer), is_steady: true }])
    }

    pub(super) fn of_data(&mut self, json: &Json, keys: Vec<Term>, lists: Lists) -> Term {
        let whole = match json {
            Json::Null => Term::absent(),
            Json::String(text) => Term::text(text),
            _ => Term::new(self.slot(Slot::Constant(from_json(json, lists))), Type::of(json)),
        };
        keys.into_iter().fold(whole, at)
    }

    /// With the worker that it is of, if it has a value for each.
    pub(super) fn input_named(
        &self,
        parsed: &IdedExpr,
        owner: Path<'c>,
        name: &str,
    ) -> Checked<(&'c Input, Option<Term>)> {
        let (lack, owners, worker): (_, &[Owner], _) = match owner {
            Path::Request => ("the request has no", &[Owner::Request], None),
            Path::Value(worker) => ("a worker has no", &[Owner::Worker, Owner::Workers], Some(worker)),
            _ => ("the workers as a whole have no", &[Owner::Workers], None),
        };
        let inputs = self.compiler.inputs.iter().filter(|input| owners.contains(&input.owner));
        let Some(input) = inputs.clone().find(|input| input.name == name) else {
            let body = owners.contains(&Owner::Request).then_some("body");
            return Err(Mistake::unknown(parsed, lack, name, inputs.map(|input| input.name).chain(body)));
        };
        Ok((input, worker.filter(|_| input.owner == Owner::Worker)))
    }

    pub(super) fn input(
        &mut self,
        parsed: &IdedExpr,
        input: &Input,
        worker: Option<Term>,
        args: Vec<Argument>,
    ) -> Checked<Term> {
        let Input { name, params, required, choices, .. } = input;
        check_count(parsed, name, args.len(), *required..=params.len())?;
        for (Argument { term, is_steady }, param) in args.iter().zip(*params) {
            expect(parsed, &term.ty, param)?;
            if !is_steady {
                return Err(Mistake::new(
                    parsed,
                    format!("`{name}` is fetched once, so it cannot depend on a worker or a loop"),
                ));
            }
            if let Some(choice) = term.as_literal().filter(|choice| !choices.is_empty() && !choices.contains(choice)) {
                return Err(Mistake::unknown(parsed, &format!("`{name}` has no"), choice, choices.iter().copied()));
            }
        }

        let header =
            args.first().and_then(|arg| arg.term.as_literal()).filter(|_| matches!(*name, "header" | "headers"));
        if let Some(refusal) = header.and_then(pointsman_sdk::check_header) {
            return Err(Mistake::new(parsed, refusal));
        }

        let has_absent_arg = args.iter().any(|arg| arg.term.may_be_absent());
        let args = args.into_iter().map(|arg| arg.term.or_null()).collect();
        let is_own = |worker: &Term| worker.expr.expr == Expr::Ident(WORKER.into()) && self.has_own_worker();
        let is_column = worker.as_ref().is_some_and(is_own);
        let slot = self.input_slot(input, Use { name, args, is_column });
        match worker.filter(|_| !is_column) {
            Some(worker) => Ok(Term::nullable(call(AT, [slot, worker.or_null()]), input.ty.clone())),
            None => Ok(Term { is_nullable: input.is_nullable || has_absent_arg, ..Term::new(slot, input.ty.clone()) }),
        }
    }

    /// Whether `worker` is the one in question here, and no loop's variable.
    fn has_own_worker(&self) -> bool {
        self.locals.iter().rposition(|(name, _)| name == WORKER) == Some(0)
    }

    fn input_slot(&mut self, input: &Input, wanted: Use) -> IdedExpr {
        if let Some((_, slot)) = self.uses.iter().find(|(known, _)| *known == wanted) {
            return slot.clone();
        }
        let mut positions = Vec::new();
        for arg in &wanted.args {
            positions.push(self.slots.len());
            self.slots.push(Slot::of(arg.clone()));
        }
        let slot = self.slot(if wanted.is_column { Slot::Column } else { Slot::Input }(input.clone(), positions));
        self.uses.push((wanted, slot.clone()));
        slot
    }
}

fn lacking(parsed: &IdedExpr, json: &Json, name: &str) -> Mistake {
    let lack = match json {
        Json::Object(_) => "the data has no".to_owned(),
        Json::Null => "the data is not set here, so it has no".to_owned(),
        _ => format!("the data is {} here, which has no", Type::of(json)),
    };
    Mistake::unknown(
        parsed,
        &lack,
        name,
        json.as_object().into_iter().flat_map(|members| members.keys().map(String::as_str)),
    )
}
