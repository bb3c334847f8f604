//! Checks and rewrites operators.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, LiteralValue, operators as op};

use super::members::{Argument, Path};
use super::mistake::{Checked, Mistake, expect, mismatch};
use super::term::{Term, call};
use super::{Rewriter, Tracked};
use crate::functions::MODULO;
use crate::inputs::Input;
use crate::json::Lists;
use crate::types::Type;

fn is_null(parsed: &IdedExpr) -> bool {
    parsed.expr == Expr::Literal(LiteralValue::Null)
}

fn not(term: Term) -> Term {
    Term::new(call(op::LOGICAL_NOT, [term.expr]), Type::Bool)
}

impl<'c> Rewriter<'c> {
    /// None if the call is of a function, and not of an operator.
    pub(super) fn operator(&mut self, parsed: &IdedExpr, operation: &CallExpr) -> Checked<Option<Path<'c>>> {
        let name = operation.func_name.as_str();
        let term = match (name, &operation.args[..]) {
            (op::INDEX | op::OPT_INDEX | op::OPT_SELECT, [owner, key]) => {
                let owner = self.path(owner)?;
                let key = self.argument(key)?;
                return self.member_by(parsed, owner, key).map(Some);
            }
            (op::LOGICAL_AND | op::LOGICAL_OR | op::LOGICAL_NOT | op::NOT_STRICTLY_FALSE, operands) => {
                let conditions = operands.iter().map(|operand| self.condition(operand));
                Term::new(call(name, conditions.collect::<Checked<Vec<_>>>()?), Type::Bool)
            }
            (op::CONDITIONAL, [condition, then, otherwise]) => {
                Term::choose(self.condition(condition)?, self.term(then)?, self.term(otherwise)?)
            }
            (op::EQUALS | op::NOT_EQUALS, [other, null] | [null, other]) if is_null(null) => {
                let path = self.path(other)?;
                let presence = self.presence(other, path)?;
                if name == op::EQUALS { not(presence) } else { presence }
            }
            (op::EQUALS | op::NOT_EQUALS, [left, right]) => self.equality(name, left, right)?,
            (op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS, [left, right]) => {
                Term::combine(self.alike(left, right, &[Type::Number, Type::Text])?, Type::Bool, |args| {
                    call(name, args)
                })
            }
            (op::IN, [item, container]) => self.containment(parsed, item, container)?,
            (op::ADD, [left, right]) => {
                let terms = self.alike(left, right, &[Type::Number, Type::Text, Type::list(Type::Any)])?;
                let ty = terms[0].ty.clone().or(terms[1].ty.clone());
                Term::combine(terms, ty, |args| call(name, args))
            }
            (op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO | op::NEGATE, operands) => {
                let numbers = operands.iter().map(|operand| self.typed(operand, &Type::Number));
                let function = if name == op::MODULO { MODULO } else { name };
                Term::combine(numbers.collect::<Checked<Vec<_>>>()?, Type::Number, |args| call(function, args))
            }
            _ => return Ok(None),
        };
        Ok(Some(Path::Value(term)))
    }

    pub(super) fn argument(&mut self, parsed: &IdedExpr) -> Checked<Argument> {
        let Tracked { rewritten, is_invariant } = self.tracking(|this| this.term(parsed))?;
        Ok(Argument { term: rewritten, is_invariant })
    }

    /// Rewrites both operands. Their types must be the same, and among `types`.
    fn alike(&mut self, left: &IdedExpr, right: &IdedExpr, types: &[Type]) -> Checked<[Term; 2]> {
        let first = self.term(left)?;
        let Some(ty) = types.iter().find(|ty| first.ty.fits(ty)) else {
            return Err(mismatch(left, &first.ty, &types[0]));
        };
        let wanted = if first.ty.item() == Some(Type::Any) { &Type::Any } else { ty };
        let second = self.typed(right, wanted)?;
        Ok([first, second])
    }

    /// Rewrites `==` or `!=`.
    fn equality(&mut self, name: &str, left: &IdedExpr, right: &IdedExpr) -> Checked<Term> {
        let first = self.path(left)?;
        let Tracked { rewritten: second, is_invariant } = self.tracking(|this| this.path(right))?;
        let (first, second) = match (first, second) {
            (Path::Label { worker, name: label, .. }, Path::Value(text)) if text.ty == Type::Text && is_invariant => {
                let label_is =
                    self.input(left, &Input::label_is(), Some(worker), vec![label, Argument::invariant(text)])?;
                let is_equal = Term::new(label_is.condition(), Type::Bool);
                return Ok(if name == op::EQUALS { is_equal } else { not(is_equal) });
            }
            paths => paths,
        };

        let mut first = self.value_of(left, first)?;
        let mut second = self.value_of(right, second)?;
        expect(right, &second.ty, &first.ty)?;

        // Null equals only null. So a guard is needed only if both sides can be null, and then on only one of them.
        first.is_nullable &= second.is_nullable;
        second.is_nullable = false;
        if first.may_be_absent() || second.may_be_absent() {
            let is_equal = Term::combine([first, second], Type::Bool, |args| call(op::EQUALS, args));
            return Ok(if name == op::EQUALS { is_equal } else { not(is_equal) });
        }
        Ok(Term::new(call(name, [first.expr, second.expr]), Type::Bool))
    }

    /// Rewrites `item in container`.
    fn containment(&mut self, parsed: &IdedExpr, item: &IdedExpr, container: &IdedExpr) -> Checked<Term> {
        let sought = self.argument(item)?;
        let whole = match self.path(container)? {
            owner @ Path::Keyed(..) => {
                let member = self.member_by(parsed, owner, sought)?;
                return self.presence(parsed, member);
            }
            Path::Body(pointer) if pointer.is_empty() && sought.term.as_literal().is_some() => {
                return self.has_member(parsed, Path::Body(pointer), sought.term);
            }
            Path::Data { json, keys } => self.data_member(json, keys, Lists::Hashed),
            path => self.value_of(container, path)?,
        };

        let Some(ty) = whole.ty.item() else {
            return Err(Mistake::new(container, format!("`in` needs a list or a map, and this is {}", whole.ty)));
        };
        expect(item, &sought.term.ty, &ty)?;
        Ok(Term::combine([sought.term, whole], Type::Bool, |args| call(op::IN, args)))
    }
}
