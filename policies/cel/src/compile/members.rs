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

/// A chain of members, as far as it has been followed. Nothing is fetched until it is known which member is wanted.
pub enum Path<'c> {
    Value(Term),
    Request,
    Workers,
    /// An input that still lacks its key, such as `request.headers`.
    Keyed(NamedInput<'c>),
    /// One label of a worker.
    Label {
        input: &'c Input,
        worker: Term,
        name: Argument,
    },
    /// A member of the body, by its JSON Pointer.
    Body(String),
    /// A member of `data`, followed by the keys that are known only once there is a request.
    Data {
        json: &'c Json,
        keys: Vec<Term>,
    },
}

/// An input that an expression names.
pub struct NamedInput<'c> {
    pub input: &'c Input,
    /// The worker whose value is wanted, if the input has a value for each worker.
    pub worker: Option<Term>,
}

/// One way in which an input is used. Equal uses share a slot, so no two inputs may have the same name.
#[derive(PartialEq)]
pub struct InputUse {
    name: &'static str,
    args: Vec<IdedExpr>,
    /// Whether only the current worker's entry is read.
    is_column: bool,
}

/// An argument of an input.
pub struct Argument {
    pub term: Term,
    /// Whether it is the same for every worker and in every iteration of a loop.
    pub is_invariant: bool,
}

impl Argument {
    pub fn invariant(term: Term) -> Self {
        Self { term, is_invariant: true }
    }
}

impl<'c> Path<'c> {
    pub fn data(json: &'c Json) -> Self {
        Self::Data { json, keys: Vec::new() }
    }

    /// Whether the members of this path are inputs.
    pub fn is_owner(&self) -> bool {
        matches!(self, Self::Request | Self::Workers | Self::Value(Term { ty: Type::Worker, .. }))
    }
}

/// The key as a step of a JSON Pointer. None unless the key is a literal.
fn pointer_step(key: &Term) -> Option<String> {
    match &key.expr.expr {
        Expr::Literal(LiteralValue::Double(position)) => Some(position.inner().to_string()),
        _ => key.as_literal().map(|name| name.replace('~', "~0").replace('/', "~1")),
    }
}

/// `whole[key]`, or null if there is no such member.
fn at(whole: Term, key: Term) -> Term {
    let ty = if let Type::List(item) = &whole.ty { Type::clone(item) } else { Type::Any };
    Term::nullable(call(AT, [whole.or_null(), key.or_null()]), ty)
}

impl<'c> Rewriter<'c> {
    /// Follows `owner.key`.
    pub(super) fn member(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Term) -> Checked<Path<'c>> {
        self.member_by(parsed, owner, Argument::invariant(key))
    }

    /// Follows `owner[key]`, where the key may be computed.
    pub(super) fn member_by(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Argument) -> Checked<Path<'c>> {
        let literal = key.term.as_literal();
        Ok(match owner {
            Path::Request if literal == Some("body") => Path::Body(String::new()),
            owner
                if owner.is_owner()
                    && let Some(name) = literal =>
            {
                let named = self.input_named(parsed, owner, name)?;
                if named.input.is_keyed() {
                    Path::Keyed(named)
                } else {
                    Path::Value(self.input(parsed, named.input, named.worker, Vec::new())?)
                }
            }
            Path::Keyed(NamedInput { input, worker: Some(worker) }) if matches!(input.name, "label" | "labels") => {
                Path::Label { input, worker, name: key }
            }
            Path::Keyed(NamedInput { input, worker }) => Path::Value(self.input(parsed, input, worker, vec![key])?),
            Path::Body(pointer) if let Some(step) = pointer_step(&key.term) => Path::Body(format!("{pointer}/{step}")),
            Path::Data { json, keys }
                if keys.is_empty()
                    && let Some(step) = pointer_step(&key.term) =>
            {
                let member = json.pointer(&format!("/{step}"));
                Path::data(member.ok_or_else(|| missing_data(parsed, json, literal.unwrap_or(&step)))?)
            }
            Path::Data { json, mut keys } => {
                keys.push(key.term);
                Path::Data { json, keys }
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

    /// Rewrites `has(owner.key)`.
    pub(super) fn has_member(&mut self, parsed: &IdedExpr, owner: Path<'c>, key: Term) -> Checked<Term> {
        let member = match (owner, key.as_literal()) {
            (Path::Data { json, keys }, Some(name)) if keys.is_empty() && json.get(name).is_none() => {
                Path::Value(Term::absent())
            }
            (owner, _) => self.member(parsed, owner, key)?,
        };
        self.presence(parsed, member)
    }

    /// A term that is true if the path leads to a value.
    pub(super) fn presence(&mut self, parsed: &IdedExpr, path: Path<'c>) -> Checked<Term> {
        match path {
            Path::Body(pointer) => self.body_member(parsed, &Input::has_field(), &pointer),
            path => Ok(self.value_of(parsed, path)?.presence()),
        }
    }

    /// Ends the path, and has its value fetched.
    pub(super) fn value_of(&mut self, parsed: &IdedExpr, path: Path<'c>) -> Checked<Term> {
        match path {
            Path::Value(term) => Ok(term),
            Path::Label { input, worker, name } => self.input(parsed, input, Some(worker), vec![name]),
            Path::Workers => self.input(parsed, &Input::positions(), None, Vec::new()),
            Path::Body(pointer) => self.body_member(parsed, &Input::field(), &pointer),
            Path::Data { json, keys } => Ok(self.data_member(json, keys, Lists::Ordered)),
            Path::Request => Err(Mistake::new(parsed, "name a member of it, as in request.prompt_tokens")),
            Path::Keyed(NamedInput { input: Input { name, .. }, .. }) => {
                Err(Mistake::new(parsed, format!("name one, as in {name}[\"name\"]")))
            }
        }
    }

    fn body_member(&mut self, parsed: &IdedExpr, input: &Input, pointer: &str) -> Checked<Term> {
        self.input(parsed, input, None, vec![Argument::invariant(Term::text(pointer))])
    }

    pub(super) fn data_member(&mut self, json: &Json, keys: Vec<Term>, lists: Lists) -> Term {
        let whole = match json {
            Json::Null => Term::absent(),
            Json::String(text) => Term::text(text),
            _ => Term::new(self.slot(Slot::Constant(from_json(json, lists))), Type::of(json)),
        };
        keys.into_iter().fold(whole, at)
    }

    /// Looks up `name` among the inputs of the request, of a worker, or of all workers.
    pub(super) fn input_named(&self, parsed: &IdedExpr, owner: Path<'c>, name: &str) -> Checked<NamedInput<'c>> {
        match owner {
            Path::Request => {
                let input = self.find_input(parsed, &[Owner::Request], name, "the request has no")?;
                Ok(NamedInput { input, worker: None })
            }
            Path::Value(worker) => {
                let input =
                    self.find_input(parsed, &[Owner::EachWorker, Owner::AllWorkers], name, "a worker has no")?;
                Ok(NamedInput { input, worker: (input.owner == Owner::EachWorker).then_some(worker) })
            }
            _ => {
                let input = self.find_input(parsed, &[Owner::AllWorkers], name, "the workers as a whole have no")?;
                Ok(NamedInput { input, worker: None })
            }
        }
    }

    fn find_input(&self, parsed: &IdedExpr, owners: &[Owner], name: &str, complaint: &str) -> Checked<&'c Input> {
        let inputs = self.compiler.inputs.iter().filter(|input| owners.contains(&input.owner));
        if let Some(input) = inputs.clone().find(|input| input.name == name) {
            return Ok(input);
        }

        let mut known: Vec<_> = inputs.map(|input| input.name).collect();
        if owners.contains(&Owner::Request) {
            known.push("body");
        }
        Err(Mistake::unknown(parsed, complaint, name, known))
    }

    /// A term that reads the input with these arguments.
    pub(super) fn input(
        &mut self,
        parsed: &IdedExpr,
        input: &Input,
        worker: Option<Term>,
        args: Vec<Argument>,
    ) -> Checked<Term> {
        check_arguments(parsed, input, &args)?;

        let has_absent_arg = args.iter().any(|arg| arg.term.may_be_absent());
        let args = args.into_iter().map(|arg| arg.term.or_null()).collect();
        let is_column = worker.as_ref().is_some_and(|worker| self.is_current_worker(worker));
        let slot = self.input_slot(input, InputUse { name: input.name, args, is_column });
        match worker {
            Some(worker) if !is_column => Ok(Term::nullable(call(AT, [slot, worker.or_null()]), input.ty.clone())),
            _ => Ok(Term { is_nullable: input.is_nullable || has_absent_arg, ..Term::new(slot, input.ty.clone()) }),
        }
    }

    /// Whether the term is the `worker` for which the expression is evaluated, and not a loop's variable of that name.
    fn is_current_worker(&self, worker: &Term) -> bool {
        worker.expr.expr == Expr::Ident(WORKER.into())
            && self.locals.iter().rposition(|local| local.name == WORKER) == Some(0)
    }

    /// The variable for this use of the input. The first such use adds its slot, after a slot for each argument.
    fn input_slot(&mut self, input: &Input, wanted: InputUse) -> IdedExpr {
        if let Some((_, variable)) = self.input_slots.iter().find(|(known, _)| *known == wanted) {
            return variable.clone();
        }

        let mut arg_slots = Vec::new();
        for arg in &wanted.args {
            arg_slots.push(self.slots.len());
            self.slots.push(Slot::of(arg.clone()));
        }

        let input = input.clone();
        let slot = if wanted.is_column { Slot::Column { input, arg_slots } } else { Slot::Input { input, arg_slots } };
        let variable = self.slot(slot);
        self.input_slots.push((wanted, variable.clone()));
        variable
    }
}

fn check_arguments(parsed: &IdedExpr, input: &Input, args: &[Argument]) -> Checked<()> {
    let Input { name, params, required, choices, .. } = input;
    check_count(parsed, name, args.len(), *required..=params.len())?;

    for (Argument { term, is_invariant }, param) in args.iter().zip(*params) {
        expect(parsed, &term.ty, param)?;
        if !is_invariant {
            let cause = format!("`{name}` is fetched once, so it cannot depend on a worker or a loop");
            return Err(Mistake::new(parsed, cause));
        }
        if let Some(choice) = term.as_literal()
            && !choices.is_empty()
            && !choices.contains(&choice)
        {
            return Err(Mistake::unknown(parsed, &format!("`{name}` has no"), choice, choices.iter().copied()));
        }
    }

    if matches!(*name, "header" | "headers")
        && let Some(header) = args.first().and_then(|arg| arg.term.as_literal())
        && let Some(refusal) = pointsman_sdk::check_header(header)
    {
        return Err(Mistake::new(parsed, refusal));
    }
    Ok(())
}

fn missing_data(parsed: &IdedExpr, json: &Json, name: &str) -> Mistake {
    let complaint = match json {
        Json::Object(_) => "the data has no".to_owned(),
        Json::Null => "the data is not set here, so it has no".to_owned(),
        _ => format!("the data is {} here, which has no", Type::of(json)),
    };
    let known = json.as_object().into_iter().flat_map(|members| members.keys());
    Mistake::unknown(parsed, &complaint, name, known.map(String::as_str))
}
