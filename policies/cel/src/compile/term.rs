//! A rewritten part of an expression, with what must be present before it is evaluated.
//!
//! Absence spreads upwards through operators and functions as a list of guards. Where true or false is needed, the
//! guards become a part of the condition, so an absent value matches nothing. Anywhere else they yield null.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, LiteralValue, operators};

use crate::types::Type;

#[derive(Clone)]
pub struct Term {
    pub expr: IdedExpr,
    pub ty: Type,
    /// Unless all of these hold, the value is absent and `expr` must not be evaluated.
    pub guards: Vec<IdedExpr>,
    /// `expr` itself may give null, which is absent too.
    pub is_nullable: bool,
}

pub fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

pub fn call(function: &str, args: impl Into<Vec<IdedExpr>>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: function.to_owned(), target: None, args: args.into() }))
}

fn null() -> IdedExpr {
    node(Expr::Literal(LiteralValue::Null))
}

fn all(conditions: impl IntoIterator<Item = IdedExpr>) -> IdedExpr {
    let joined = conditions.into_iter().reduce(|earlier, later| call(operators::LOGICAL_AND, [earlier, later]));
    joined.unwrap_or(node(Expr::Literal(LiteralValue::Boolean(true.into()))))
}

impl Term {
    /// A term that is always present.
    pub fn new(expr: IdedExpr, ty: Type) -> Self {
        Self { expr, ty, guards: Vec::new(), is_nullable: false }
    }

    pub fn nullable(expr: IdedExpr, ty: Type) -> Self {
        Self { is_nullable: true, ..Self::new(expr, ty) }
    }

    pub fn text(text: &str) -> Self {
        Self::new(node(Expr::Literal(LiteralValue::String(text.to_owned().into()))), Type::Text)
    }

    pub fn absent() -> Self {
        Self::nullable(null(), Type::Null)
    }

    pub fn as_literal(&self) -> Option<&str> {
        if let Expr::Literal(LiteralValue::String(text)) = &self.expr.expr { Some(text.inner()) } else { None }
    }

    pub fn may_be_absent(&self) -> bool {
        self.is_nullable || !self.guards.is_empty()
    }

    /// The term that `build` makes of the operands. If an operand is absent, the term is absent too, or false if its
    /// type is `Bool`.
    pub fn combine(
        operands: impl IntoIterator<Item = Self>,
        ty: Type,
        build: impl FnOnce(Vec<IdedExpr>) -> IdedExpr,
    ) -> Self {
        let mut guards = Vec::new();
        let mut exprs = Vec::new();
        for operand in operands.into_iter().map(Self::guarded) {
            guards.extend(operand.guards);
            exprs.push(operand.expr);
        }

        let term = Self { expr: build(exprs), ty, guards, is_nullable: false };
        if term.ty == Type::Bool { Self::new(term.condition(), Type::Bool) } else { term }
    }

    /// The same term, but where it could be null, a guard says that it is absent.
    fn guarded(mut self) -> Self {
        if self.is_nullable {
            self.is_nullable = false;
            self.guards.push(call(operators::NOT_EQUALS, [self.expr.clone(), null()]));
        }
        self
    }

    /// A term that is true if this one is present.
    pub fn presence(self) -> Self {
        Self::new(all(self.guarded().guards), Type::Bool)
    }

    /// An expression that gives false if the term is absent.
    pub fn condition(self) -> IdedExpr {
        let Self { expr, guards, .. } = self.guarded();
        all(guards.into_iter().chain([expr]))
    }

    /// An expression that gives null if the term is absent.
    pub fn or_null(self) -> IdedExpr {
        if self.guards.is_empty() {
            self.expr
        } else {
            call(operators::CONDITIONAL, [all(self.guards), self.expr, null()])
        }
    }

    /// `condition ? then : otherwise`.
    pub fn choose(condition: IdedExpr, then: Self, otherwise: Self) -> Self {
        let is_nullable = then.may_be_absent() || otherwise.may_be_absent();
        let ty = then.ty.clone().or(otherwise.ty.clone());
        let expr = call(operators::CONDITIONAL, [condition, then.or_null(), otherwise.or_null()]);
        Self { is_nullable, ..Self::new(expr, ty) }
    }

    /// This term if it is present, or else `default`.
    pub fn or(self, default: Self) -> Self {
        let Self { expr, ty, guards, .. } = self.guarded();
        Self::choose(all(guards), Self::new(expr, ty), default)
    }
}
