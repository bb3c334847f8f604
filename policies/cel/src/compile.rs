//! Checks an expression, and rewrites it for the `cel` crate's interpreter.
//!
//! Each input that it names becomes a [`Slot`], each number a `double`, and each value that may be absent gets a guard.

mod calls;
mod members;
mod mistake;
mod operators;
mod term;

use std::sync::Arc;

use cel::common::ast::{ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue, MapExpr};
use cel::{Env, IdedExpr};
use serde_json::Value as Json;

use crate::expression::{Expression, Slot};
use crate::inputs::{self, Input};
use crate::json::MAX_EXACT;
use crate::slots::{WORKER, name_of};
use crate::types::Type;
use members::{Path, Use};
use mistake::{Checked, Mistake, expect, mismatch, place};
use term::{Term, node};

/// Short enough to be shown wherever settings are. A long list belongs in `data`.
const MAX_SOURCE_BYTES: usize = 4096;
/// What `type(x)` can be compared with.
const TYPE_NAMES: [&str; 5] = ["bool", "double", "string", "list", "map"];

/// What all the expressions of one rule are compiled with.
pub struct Compiler {
    env: Arc<Env>,
    inputs: Vec<Input>,
    data: Json,
}

/// How often an expression is evaluated.
#[derive(Clone, Copy, PartialEq)]
pub enum Per {
    Request,
    Worker,
}

impl Compiler {
    pub fn new(data: Json) -> Result<Self, String> {
        let env = crate::functions::environment().map_err(|cause| cause.to_string())?;
        Ok(Self { env: Arc::new(env), inputs: inputs::all(), data })
    }

    /// A setting that is not text, such as 200, is an expression too.
    pub fn compile(&self, setting: &str, given: &Json, per: Per, wanted: &Type) -> Result<Expression, String> {
        let source = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("`{setting}` has more than {MAX_SOURCE_BYTES} bytes; put long lists in `data`"));
        }
        let (parsed, positions) = self.env.parser().parse_with_source_info(&source).map_err(|errors| {
            let first = errors.errors.first().map(|error| (error.pos, error.msg.as_str()));
            let ((line, column), cause) = first.unwrap_or_default();
            let hint = if cause.contains("has()") {
                ", which takes has(a.b); for a name in quotes, write 'b' in a"
            } else {
                ""
            };
            format!("`{setting}`, {}: {cause}{hint}", place(line as usize, column as usize))
        })?;

        let locals = Vec::from_iter((per == Per::Worker).then(|| (WORKER.to_owned(), Type::Worker)));
        let mut rewriter =
            Rewriter { compiler: self, slots: Vec::new(), uses: Vec::new(), locals, outermost_used: usize::MAX };
        let term = rewriter.typed(&parsed, wanted).map_err(|mistake| mistake.describe(setting, &positions))?;
        let ty = term.ty.clone();
        let root = if *wanted == Type::Bool { term.condition() } else { term.or_null() };
        Ok(Expression {
            setting: setting.to_owned(),
            source,
            ty,
            root: root.into(),
            slots: rewriter.slots,
            env: self.env.clone(),
        })
    }
}

/// Rewrites one expression.
struct Rewriter<'c> {
    compiler: &'c Compiler,
    slots: Vec<Slot>,
    /// The inputs that have a slot already.
    uses: Vec<(Use, IdedExpr)>,
    /// `worker` if there is one, and then the variables of the loops around the part at hand.
    locals: Vec<(String, Type)>,
    /// The lowest position in `locals` that the part at hand uses.
    outermost_used: usize,
}

impl<'c> Rewriter<'c> {
    fn typed(&mut self, parsed: &IdedExpr, wanted: &Type) -> Checked<Term> {
        let term = self.term(parsed)?;
        expect(parsed, &term.ty, wanted)?;
        Ok(term)
    }

    fn condition(&mut self, parsed: &IdedExpr) -> Checked<IdedExpr> {
        Ok(self.typed(parsed, &Type::Bool)?.condition())
    }

    fn term(&mut self, parsed: &IdedExpr) -> Checked<Term> {
        let path = self.path(parsed)?;
        self.value_of(parsed, path)
    }

    fn path(&mut self, parsed: &IdedExpr) -> Checked<Path<'c>> {
        Ok(Path::Value(match &parsed.expr {
            Expr::Ident(name) => return self.name(parsed, name),
            Expr::Select(select) if select.test => {
                let owner = self.path(&select.operand)?;
                self.has_member(parsed, owner, Term::text(&select.field))?
            }
            Expr::Select(select) => {
                let owner = self.path(&select.operand)?;
                return self.member(parsed, owner, Term::text(&select.field));
            }
            Expr::Call(call) if let Some(path) = self.operator(parsed, call)? => return Ok(path),
            Expr::Call(call) => self.shared(|this| this.call(parsed, call))?,
            Expr::Comprehension(comprehension) => self.shared(|this| this.comprehension(comprehension))?,
            Expr::Literal(literal) => self::literal(literal),
            Expr::List(list) => self.list(list)?,
            Expr::Map(map) => self.map(parsed, map)?,
            Expr::Struct(_) | Expr::Unspecified => return Err(Mistake::new(parsed, "there are no message types")),
        }))
    }

    fn name(&mut self, at: &IdedExpr, name: &str) -> Checked<Path<'c>> {
        if let Some(position) = self.locals.iter().rposition(|(local, _)| local == name) {
            self.outermost_used = self.outermost_used.min(position);
            let ty = self.locals[position].1.clone();
            // A list can have nulls. A loop's result, which is called `@result`, is never one.
            let is_nullable = ty != Type::Worker && !name.starts_with('@');
            return Ok(Path::Value(Term { is_nullable, ..Term::new(node(at.expr.clone()), ty) }));
        }
        match name {
            "request" => Ok(Path::Request),
            "workers" => Ok(Path::Workers),
            "data" => Ok(Path::data(&self.compiler.data)),
            WORKER => {
                Err(Mistake::new(at, "only `keep`, `penalty_ms` and `cost` have a `worker`; try workers.all(w, ...)"))
            }
            _ if TYPE_NAMES.contains(&name) => Ok(Path::Value(Term::new(node(at.expr.clone()), Type::Any))),
            _ => {
                let known = self.locals.iter().map(|(local, _)| local.as_str()).chain(["request", "workers", "data"]);
                let mut mistake =
                    Mistake::unknown(at, "there is no", name, known.filter(|name| !name.starts_with('@')));
                mistake.cause += &format!(". Text needs quotes: '{name}'");
                Err(mistake)
            }
        }
    }

    fn slot(&mut self, slot: Slot) -> IdedExpr {
        self.slots.push(slot);
        node(Expr::Ident(name_of(self.slots.len() - 1)))
    }

    /// Also says whether the part is the same for every worker and in every turn of a loop.
    fn tracking<T>(&mut self, rewrite: impl FnOnce(&mut Self) -> Checked<T>) -> Checked<(T, bool)> {
        let before = std::mem::replace(&mut self.outermost_used, usize::MAX);
        let rewritten = rewrite(self)?;
        let is_steady = self.outermost_used >= self.locals.len();
        self.outermost_used = self.outermost_used.min(before);
        Ok((rewritten, is_steady))
    }

    /// Has a part evaluated only once, if that is enough.
    fn shared(&mut self, rewrite: impl FnOnce(&mut Self) -> Checked<Term>) -> Checked<Term> {
        let (term, is_steady) = self.tracking(rewrite)?;
        let is_costly = matches!(&term.expr.expr, Expr::Call(_) | Expr::Comprehension(_)) && term.ty != Type::Any;
        if !is_steady || !is_costly || self.locals.is_empty() {
            return Ok(term);
        }
        let (ty, is_nullable) = (term.ty.clone(), term.may_be_absent());
        Ok(Term { is_nullable, ..Term::new(self.slot(Slot::of(term.or_null())), ty) })
    }

    /// What the macros `all`, `exists`, `exists_one`, `map` and `filter` stand for.
    fn comprehension(&mut self, parsed: &ComprehensionExpr) -> Checked<Term> {
        let (range, start) = (self.term(&parsed.iter_range)?, self.term(&parsed.accu_init)?);
        let item = range.ty.item().ok_or_else(|| mismatch(&parsed.iter_range, &range.ty, &Type::list(Type::Any)))?;
        self.locals.extend([(parsed.accu_var.clone(), start.ty), (parsed.iter_var.clone(), item)]);
        let (loop_cond, step) = (self.condition(&parsed.loop_cond)?, self.term(&parsed.loop_step)?);
        self.locals.truncate(self.locals.len() - 2);
        self.locals.push((parsed.accu_var.clone(), step.ty));
        let result = self.term(&parsed.result)?;
        self.locals.pop();
        Ok(Term::of([range], result.ty, |mut range| {
            node(Expr::Comprehension(Box::new(ComprehensionExpr {
                iter_range: range.remove(0),
                accu_init: start.expr,
                loop_cond,
                loop_step: step.expr,
                result: result.expr,
                ..parsed.clone()
            })))
        }))
    }

    fn list(&mut self, parsed: &ListExpr) -> Checked<Term> {
        let items = parsed.elements.iter().map(|item| self.term(item)).collect::<Checked<Vec<_>>>()?;
        let ty = Type::list(items.iter().map(|item| item.ty.clone()).fold(Type::Null, Type::or));
        Ok(Term::new(node(Expr::List(ListExpr::new(items.into_iter().map(Term::or_null).collect()))), ty))
    }

    fn map(&mut self, at: &IdedExpr, parsed: &MapExpr) -> Checked<Term> {
        let mut map = parsed.clone();
        for entry in &mut map.entries {
            let EntryExpr::MapEntry(entry) = &mut entry.expr else { return Err(Mistake::new(at, "this is no map")) };
            // A whole number must stay one to be a key.
            if !matches!(entry.key.expr, Expr::Literal(_)) {
                entry.key = self.typed(&entry.key, &Type::Text)?.or_null();
            }
            entry.value = self.term(&entry.value)?.or_null();
        }
        Ok(Term::new(node(Expr::Map(map)), Type::Map))
    }
}

fn literal(literal: &LiteralValue) -> Term {
    let double = |number: f64| LiteralValue::Double(number.into());
    let (value, ty) = match literal {
        LiteralValue::Null => return Term::absent(),
        LiteralValue::Int(whole) if whole.inner().unsigned_abs() <= MAX_EXACT => {
            (double(*whole.inner() as f64), Type::Number)
        }
        LiteralValue::UInt(whole) if *whole.inner() <= MAX_EXACT => (double(*whole.inner() as f64), Type::Number),
        LiteralValue::Int(_) | LiteralValue::UInt(_) | LiteralValue::Double(_) => (literal.clone(), Type::Number),
        LiteralValue::Boolean(_) => (literal.clone(), Type::Bool),
        LiteralValue::String(_) => (literal.clone(), Type::Text),
        LiteralValue::Bytes(_) => (literal.clone(), Type::Any),
    };
    Term::new(node(Expr::Literal(value)), ty)
}
