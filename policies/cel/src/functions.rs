//! The functions that an expression can call, and the few that the `cel` crate does not have.

use std::any::Any;

use cel::common::functions::Function as Implementation;
use cel::common::types::{self, CelBool, CelDouble, CelList, CelNull, Kind};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::{DeclarationError, Env, ExecutionError};
use regex::Regex;

use crate::json::{MAX_EXACT, to_json};
use crate::types::Type;
use crate::values::Value;

/// A member of a list or a map, or null if there is none.
pub const AT: &str = "@at";
/// An `int` as a `double`, unless it is too large to stay exact.
pub const NUMBER: &str = "@number";
pub const MODULO: &str = "@modulo";
/// The least number in a list, whose nulls are ignored.
pub const LEAST: &str = "@least";
/// The greatest number in a list, whose nulls are ignored.
pub const GREATEST: &str = "@greatest";
/// Matches text against a compiled [`Pattern`]. The `cel` crate's `matches` would compile the pattern at every call.
pub const MATCHES: &str = "@matches";

/// The type of a function's parameter or result.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Bool,
    Number,
    /// A number that the `cel` crate takes or gives as an `int`.
    Whole,
    Text,
    Texts,
    Any,
}

impl Shape {
    pub fn ty(self) -> Type {
        match self {
            Self::Bool => Type::Bool,
            Self::Number | Self::Whole => Type::Number,
            Self::Text => Type::Text,
            Self::Texts => Type::list(Type::Text),
            Self::Any => Type::Any,
        }
    }
}

pub struct Function {
    pub name: &'static str,
    /// Whether the first parameter stands before the dot.
    pub is_method: bool,
    pub params: &'static [Shape],
    /// How many of the parameters must be given. The rest can be left out.
    pub required: usize,
    pub result: Shape,
}

const fn function(name: &'static str, params: &'static [Shape], result: Shape) -> Function {
    Function { name, is_method: false, params, required: params.len(), result }
}

const fn method(name: &'static str, params: &'static [Shape], result: Shape) -> Function {
    Function { is_method: true, ..function(name, params, result) }
}

pub const ALL: &[Function] = {
    use Shape::{Any, Bool, Number, Text, Texts, Whole};
    &[
        function("size", &[Any], Whole),
        method("size", &[Any], Whole),
        method("contains", &[Text, Text], Bool),
        method("startsWith", &[Text, Text], Bool),
        method("endsWith", &[Text, Text], Bool),
        method("lowerAscii", &[Text], Text),
        method("upperAscii", &[Text], Text),
        method("trim", &[Text], Text),
        method("split", &[Text, Text], Texts),
        method("replace", &[Text, Text, Text], Text),
        method("indexOf", &[Text, Text], Whole),
        method("lastIndexOf", &[Text, Text], Whole),
        Function { required: 2, ..method("substring", &[Text, Whole, Whole], Text) },
        Function { required: 1, ..method("join", &[Texts, Text], Text) },
        function("string", &[Any], Text),
        function("double", &[Any], Number),
        function("int", &[Any], Whole),
        function("bool", &[Any], Bool),
        function("type", &[Any], Any),
        function("hash", &[Any], Number),
        function("math.abs", &[Number], Number),
        function("math.ceil", &[Number], Number),
        function("math.floor", &[Number], Number),
        function("math.round", &[Number], Number),
        function("math.sqrt", &[Number], Number),
    ]
};

pub fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings)?;
    env.add_extension(cel::extensions::math)?;
    let own: [(&str, usize, Implementation); 7] = [
        (AT, 2, at),
        (NUMBER, 1, number),
        (MODULO, 2, modulo),
        (LEAST, 1, |args| extreme("min", &args, f64::min)),
        (GREATEST, 1, |args| extreme("max", &args, f64::max)),
        (MATCHES, 2, matches),
        ("hash", 1, hash),
    ];
    for (name, param_count, implementation) in own {
        let params: Vec<_> = (0..param_count).map(|_| types::DYN_TYPE).collect();
        env.add_overload(name, name, params, implementation)?;
    }
    Ok(env)
}

type Answer<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

fn wrong_types(function: &str, args: &[CowVal<'_, '_>]) -> ExecutionError {
    ExecutionError::no_such_overload(function, args.iter().map(|arg| arg.get_type().name().to_owned()).collect())
}

/// A member of a borrowed list or map is borrowed too, so nothing of a large `data` is copied.
fn at<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    let key = &*args[1];
    let member = match &args[0] {
        CowVal::Borrowed(whole) => whole.as_indexer().and_then(|whole| whole.get(key).ok()),
        CowVal::Owned(whole) => whole.as_indexer().and_then(|whole| Some(whole.get(key).ok()?.into_owned().into())),
    };
    Ok(member.unwrap_or(CowVal::Borrowed(&CelNull)))
}

fn number<'b, 'v>(mut args: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    match Value::of(&*args[0]).as_number() {
        Some(number) if number.abs() <= MAX_EXACT as f64 => Ok(CowVal::owned(CelDouble::from(number))),
        _ => Ok(args.remove(0)),
    }
}

fn extreme<'b, 'v>(name: &str, args: &[CowVal<'b, 'v>], choose: fn(f64, f64) -> f64) -> Answer<'b, 'v> {
    let list = args[0].downcast_ref::<CelList<'_>>().ok_or_else(|| wrong_types(name, args))?;
    let present = list.inner().iter().map(|item| Value::of(&**item)).filter(|item| !matches!(item, Value::Null));
    let numbers = present.map(Value::as_number).collect::<Option<Vec<_>>>().ok_or_else(|| wrong_types(name, args))?;
    let chosen = numbers.into_iter().reduce(choose);
    Ok(chosen.map_or(CowVal::Borrowed(&CelNull), |number| CowVal::owned(CelDouble::from(number))))
}

fn modulo<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    let operand = |position: usize| Value::of(&*args[position]).as_number().ok_or_else(|| wrong_types("%", &args));
    let number = operand(0)?;
    let divisor = operand(1)?;
    Ok(CowVal::owned(CelDouble::from(number % divisor)))
}

fn matches<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    let (Value::Text(text), Some(Pattern(pattern))) = (Value::of(&*args[0]), args[1].downcast_ref()) else {
        return Err(wrong_types("matches", &args));
    };
    Ok(CowVal::owned(CelBool::from(pattern.is_match(text))))
}

/// Hashes any value to a number from 0 up to but not including 1.
fn hash<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Answer<'b, 'v> {
    let json = to_json(Value::of(&*args[0])).map_err(|_| wrong_types("hash", &args))?;
    let bits = pointsman_sdk::hash(json.to_string().as_bytes()) >> 11;
    Ok(CowVal::owned(CelDouble::from(bits as f64 / (1_u64 << 53) as f64)))
}

/// A compiled regular expression, as a CEL value.
#[derive(Clone, Debug)]
pub struct Pattern(pub Regex);

static PATTERN_TYPE: types::Type = types::Type::simple_type(Kind::Opaque, "pattern");

impl StaticVal for Pattern {}

impl Val for Pattern {
    fn get_type(&self) -> &types::Type {
        &PATTERN_TYPE
    }

    fn cel_type() -> &'static types::Type {
        &PATTERN_TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}
