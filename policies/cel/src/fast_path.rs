//! A fast path for expressions that have only operators, which most do.
//!
//! The `cel` crate's interpreter looks up each name and boxes each result. That took a tenth of a request's CPU time.
//! The fast path answers only where all types are as expected, and leaves every other case and error to the interpreter.

use cel::IdedExpr;
use cel::common::ast::{Expr, operators as op};

use crate::slots::{Variables, position_of};
use crate::values::{OwnedValue, Value};

pub enum FastPath {
    Constant(OwnedValue),
    Slot(usize),
    Not(Box<Self>),
    Binary(Operator, Box<[Self; 2]>),
    Conditional(Box<[Self; 3]>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    And,
    Or,
    Equals,
    NotEquals,
    In,
    Less,
    LessEquals,
    Greater,
    GreaterEquals,
    Add,
    Subtract,
    Multiply,
    Divide,
}

const OPERATORS: [(&str, Operator); 13] = [
    (op::LOGICAL_AND, Operator::And),
    (op::LOGICAL_OR, Operator::Or),
    (op::EQUALS, Operator::Equals),
    (op::NOT_EQUALS, Operator::NotEquals),
    (op::IN, Operator::In),
    (op::LESS, Operator::Less),
    (op::LESS_EQUALS, Operator::LessEquals),
    (op::GREATER, Operator::Greater),
    (op::GREATER_EQUALS, Operator::GreaterEquals),
    (op::ADD, Operator::Add),
    (op::SUBSTRACT, Operator::Subtract),
    (op::MULTIPLY, Operator::Multiply),
    (op::DIVIDE, Operator::Divide),
];

impl FastPath {
    /// None if the expression has anything but literals, slots and these operators.
    pub fn of(expr: &IdedExpr) -> Option<Self> {
        Some(match &expr.expr {
            Expr::Literal(literal) => Self::Constant(OwnedValue::of(Value::of(&*literal.to_val())).ok()?),
            Expr::Ident(name) => Self::Slot(position_of(name)?),
            Expr::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
                (op::LOGICAL_NOT, [only]) => Self::Not(Box::new(Self::of(only)?)),
                (op::CONDITIONAL, [condition, then, otherwise]) => {
                    Self::Conditional(Box::new([Self::of(condition)?, Self::of(then)?, Self::of(otherwise)?]))
                }
                (name, [left, right]) => {
                    let (_, operator) = OPERATORS.into_iter().find(|(known, _)| *known == name)?;
                    Self::Binary(operator, Box::new([Self::of(left)?, Self::of(right)?]))
                }
                _ => return None,
            },
            _ => return None,
        })
    }

    /// None if the interpreter must answer.
    pub fn evaluate<'a>(&'a self, variables: &Variables<'a>) -> Option<Value<'a>> {
        match self {
            Self::Constant(owned) => Some(owned.value()),
            Self::Slot(position) => variables.get(*position).ok().map(OwnedValue::value),
            Self::Not(operand) => Some(Value::Bool(!operand.truth(variables)?)),
            Self::Conditional(operands) => {
                let [condition, then, otherwise] = &**operands;
                let chosen = if condition.truth(variables)? { then } else { otherwise };
                chosen.evaluate(variables)
            }
            Self::Binary(operator, operands) => {
                let [left, right] = &**operands;
                match operator {
                    Operator::And => Some(Value::Bool(left.truth(variables)? && right.truth(variables)?)),
                    Operator::Or => Some(Value::Bool(left.truth(variables)? || right.truth(variables)?)),
                    _ => apply(*operator, left.evaluate(variables)?, right.evaluate(variables)?),
                }
            }
        }
    }

    fn truth(&self, variables: &Variables<'_>) -> Option<bool> {
        if let Value::Bool(truth) = self.evaluate(variables)? { Some(truth) } else { None }
    }
}

fn apply<'a>(operator: Operator, left: Value<'a>, right: Value<'a>) -> Option<Value<'a>> {
    use Value::{Bool, Number, Other, Text};
    Some(match (operator, left, right) {
        (Operator::In, item, Other(whole)) => Bool(item.with_val(|item| whole.as_container()?.contains(item).ok())?),
        (Operator::NotEquals, Other(_), Value::Null) => Bool(true),
        (_, Other(_), _) | (_, _, Other(_)) => return None,
        (Operator::Equals | Operator::NotEquals, ..) => {
            let is_equal = match (left, right) {
                (Value::Null, Value::Null) => true,
                (Bool(left), Bool(right)) => left == right,
                (Number(left), Number(right)) => left == right,
                (Text(left), Text(right)) => left == right,
                _ => false,
            };
            Bool(is_equal == (operator == Operator::Equals))
        }
        (Operator::Less, Number(left), Number(right)) => Bool(left < right),
        (Operator::LessEquals, Number(left), Number(right)) => Bool(left <= right),
        (Operator::Greater, Number(left), Number(right)) => Bool(left > right),
        (Operator::GreaterEquals, Number(left), Number(right)) => Bool(left >= right),
        (Operator::Add, Number(left), Number(right)) => Number(left + right),
        (Operator::Subtract, Number(left), Number(right)) => Number(left - right),
        (Operator::Multiply, Number(left), Number(right)) => Number(left * right),
        (Operator::Divide, Number(left), Number(right)) => Number(left / right),
        _ => return None,
    })
}
