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
use cel::{Env, IdedExpr, ParseErrors};
use serde_json::Value as Json;

use crate::expression::{Expression, Slot};
use crate::inputs::{self, Input};
use crate::json::MAX_EXACT;
use crate::slots::{WORKER, name_of};
use crate::types::Type;
use members::{InputUse, Path};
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

    /// Compiles the value of one setting. A value that is not text, such as 200, is an expression too.
    pub fn compile(&self, setting: &str, given: &Json, per: Per, wanted: &Type) -> Result<Expression, String> {
        let source = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("`{setting}` has more than {MAX_SOURCE_BYTES} bytes; put long lists in `data`"));
        }
        let (parsed, positions) =
            self.env.parser().parse_with_source_info(&source).map_err(|errors| syntax_error(setting, &errors))?;

        let locals = match per {
            Per::Request => Vec::new(),
            Per::Worker => vec![Local::new(WORKER, Type::Worker)],
        };
        let mut rewriter =
            Rewriter { compiler: self, slots: Vec::new(), input_slots: Vec::new(), locals, outermost_used: usize::MAX };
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

fn syntax_error(setting: &str, errors: &ParseErrors) -> String {
    let first = errors.errors.first();
    let (line, column) = first.map(|error| error.pos).unwrap_or_default();
    let cause = first.map_or("", |error| error.msg.as_str());
    let hint =
        if cause.contains("has()") { ", which takes has(a.b); for a name in quotes, write 'b' in a" } else { "" };
    format!("`{setting}`, {}: {cause}{hint}", place(line as usize, column as usize))
}

/// A variable in scope: `worker`, or the item or accumulator of a loop.
struct Local {
    name: String,
    ty: Type,
}

impl Local {
    fn new(name: &str, ty: Type) -> Self {
        Self { name: name.to_owned(), ty }
    }
}

/// A rewritten subexpression, with what it depends on.
struct Tracked<T> {
    rewritten: T,
    /// Whether its value is the same for every worker and in every iteration of the loops around it.
    is_invariant: bool,
}

/// Rewrites one expression.
struct Rewriter<'c> {
    compiler: &'c Compiler,
    slots: Vec<Slot>,
    /// The variable of each input that has a slot already, so that no input is fetched twice.
    input_slots: Vec<(InputUse, IdedExpr)>,
    /// `worker` if there is one, and then the variables of the loops around the current subexpression.
    locals: Vec<Local>,
    /// The lowest position in `locals` that the current subexpression uses.
    outermost_used: usize,
}

impl<'c> Rewriter<'c> {
    /// Rewrites a subexpression that must have the type `wanted`.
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

    /// Rewrites a subexpression whose members may yet be asked for.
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
            Expr::Call(call) => self.hoisted(|this| this.call(parsed, call))?,
            Expr::Comprehension(comprehension) => self.hoisted(|this| this.comprehension(comprehension))?,
            Expr::Literal(literal) => self::literal(literal),
            Expr::List(list) => self.list(list)?,
            Expr::Map(map) => self.map(parsed, map)?,
            Expr::Struct(_) | Expr::Unspecified => return Err(Mistake::new(parsed, "there are no message types")),
        }))
    }

    fn name(&mut self, at: &IdedExpr, name: &str) -> Checked<Path<'c>> {
        if let Some(position) = self.locals.iter().rposition(|local| local.name == name) {
            self.outermost_used = self.outermost_used.min(position);
            let ty = self.locals[position].ty.clone();
            // A loop's item can be null. Its accumulator, which is called `@result`, cannot.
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
                let locals = self.locals.iter().map(|local| local.name.as_str()).filter(|name| !name.starts_with('@'));
                let mut mistake =
                    Mistake::unknown(at, "there is no", name, locals.chain(["request", "workers", "data"]));
                mistake.cause += &format!(". Text needs quotes: '{name}'");
                Err(mistake)
            }
        }
    }

    /// Adds a slot, and returns the variable that reads it.
    fn slot(&mut self, slot: Slot) -> IdedExpr {
        self.slots.push(slot);
        node(Expr::Ident(name_of(self.slots.len() - 1)))
    }

    /// Runs `rewrite`, and notes whether the subexpression uses any variable from outside itself.
    fn tracking<T>(&mut self, rewrite: impl FnOnce(&mut Self) -> Checked<T>) -> Checked<Tracked<T>> {
        let before = std::mem::replace(&mut self.outermost_used, usize::MAX);
        let rewritten = rewrite(self)?;
        let is_invariant = self.outermost_used >= self.locals.len();
        self.outermost_used = self.outermost_used.min(before);
        Ok(Tracked { rewritten, is_invariant })
    }

    /// Runs `rewrite`, and moves a costly invariant subexpression into a slot, where it is evaluated only once.
    fn hoisted(&mut self, rewrite: impl FnOnce(&mut Self) -> Checked<Term>) -> Checked<Term> {
        let Tracked { rewritten: term, is_invariant } = self.tracking(rewrite)?;
        let is_costly = matches!(&term.expr.expr, Expr::Call(_) | Expr::Comprehension(_)) && term.ty != Type::Any;
        if !is_invariant || !is_costly || self.locals.is_empty() {
            return Ok(term);
        }

        let ty = term.ty.clone();
        let is_nullable = term.may_be_absent();
        Ok(Term { is_nullable, ..Term::new(self.slot(Slot::of(term.or_null())), ty) })
    }

    /// Rewrites a loop, which the parser makes of the macros `all`, `exists`, `exists_one`, `map` and `filter`.
    fn comprehension(&mut self, parsed: &ComprehensionExpr) -> Checked<Term> {
        let range = self.term(&parsed.iter_range)?;
        let start = self.term(&parsed.accu_init)?;
        let item = range.ty.item().ok_or_else(|| mismatch(&parsed.iter_range, &range.ty, &Type::list(Type::Any)))?;

        self.locals.extend([Local::new(&parsed.accu_var, start.ty), Local::new(&parsed.iter_var, item)]);
        let loop_cond = self.condition(&parsed.loop_cond)?;
        let step = self.term(&parsed.loop_step)?;
        self.locals.truncate(self.locals.len() - 2);

        self.locals.push(Local::new(&parsed.accu_var, step.ty));
        let result = self.term(&parsed.result)?;
        self.locals.pop();

        Ok(Term::combine([range], result.ty, |mut range| {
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
            // A literal key is not rewritten, since that would make a `double` of a whole number, which cannot be a key.
            if !matches!(entry.key.expr, Expr::Literal(_)) {
                entry.key = self.typed(&entry.key, &Type::Text)?.or_null();
            }
            entry.value = self.term(&entry.value)?.or_null();
        }
        Ok(Term::new(node(Expr::Map(map)), Type::Map))
    }
}

/// A whole number becomes a `double`, unless it is too large to stay exact.
fn literal(literal: &LiteralValue) -> Term {
    let double = |number: f64| Term::new(node(Expr::Literal(LiteralValue::Double(number.into()))), Type::Number);
    let unchanged = |ty| Term::new(node(Expr::Literal(literal.clone())), ty);
    match literal {
        LiteralValue::Null => Term::absent(),
        LiteralValue::Int(whole) if whole.inner().unsigned_abs() <= MAX_EXACT => double(*whole.inner() as f64),
        LiteralValue::UInt(whole) if *whole.inner() <= MAX_EXACT => double(*whole.inner() as f64),
        LiteralValue::Int(_) | LiteralValue::UInt(_) | LiteralValue::Double(_) => unchanged(Type::Number),
        LiteralValue::Boolean(_) => unchanged(Type::Bool),
        LiteralValue::String(_) => unchanged(Type::Text),
        LiteralValue::Bytes(_) => unchanged(Type::Any),
    }
}
