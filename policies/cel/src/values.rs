//! Converts between the `cel` crate's values, JSON and what the gateway gives. Null stands for all that is absent.

use std::collections::HashMap;

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt};
use cel::common::value::Val;
use serde_json::Value as Json;

use crate::types::Type;

pub type Boxed = Box<dyn Val>;

/// Up to here, a `double` holds every whole number.
pub const MAX_EXACT: u64 = 1 << 53;

/// What an input can give.
pub trait Fetched {
    const IS_NULLABLE: bool = false;

    fn ty() -> Type;

    fn boxed(self) -> Result<Boxed, String>;
}

macro_rules! fetched {
    ($($rust:ty: $ty:ident, $convert:expr;)*) => {$(
        impl Fetched for $rust {
            fn ty() -> Type {
                Type::$ty
            }

            fn boxed(self) -> Result<Boxed, String> {
                Ok(Box::new($convert(self)))
            }
        }
    )*};
}

/// A worker, by its place in the lists.
pub struct Position(pub u32);

fetched! {
    bool: Bool, CelBool::from;
    f64: Number, CelDouble::from;
    u32: Number, |count| CelDouble::from(f64::from(count));
    u64: Number, CelUInt::from;
    String: Text, CelString::from;
    Position: Worker, |Position(at)| CelInt::from(i64::from(at));
}

impl Fetched for Json {
    const IS_NULLABLE: bool = true;

    fn ty() -> Type {
        Type::Any
    }

    fn boxed(self) -> Result<Boxed, String> {
        Ok(from_json(&self, Lists::Ordered))
    }
}

impl<T: Fetched> Fetched for Option<T> {
    const IS_NULLABLE: bool = true;

    fn ty() -> Type {
        T::ty()
    }

    fn boxed(self) -> Result<Boxed, String> {
        self.map_or(Ok(Box::new(CelNull)), T::boxed)
    }
}

impl<T: Fetched> Fetched for Result<T, String> {
    const IS_NULLABLE: bool = T::IS_NULLABLE;

    fn ty() -> Type {
        T::ty()
    }

    fn boxed(self) -> Result<Boxed, String> {
        self?.boxed()
    }
}

impl<T: Fetched> Fetched for Vec<T> {
    fn ty() -> Type {
        Type::list(T::ty())
    }

    fn boxed(self) -> Result<Boxed, String> {
        let mut items = Vec::with_capacity(self.len());
        for item in self {
            items.push(item.boxed()?);
        }
        Ok(Box::new(CelList::from(items)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lists {
    Ordered,
    /// For the right side of `in`: a list of text and whole numbers becomes a map, which is not searched item by item.
    Hashed,
}

pub fn from_json(json: &Json, lists: Lists) -> Boxed {
    match json {
        Json::Null => Box::new(CelNull),
        Json::Bool(truth) => Box::new(CelBool::from(*truth)),
        Json::Number(number) => match (number.as_u64(), number.as_i64()) {
            (Some(large), _) if large > MAX_EXACT => Box::new(CelUInt::from(large)),
            (_, Some(large)) if large.unsigned_abs() > MAX_EXACT => Box::new(CelInt::from(large)),
            _ => Box::new(CelDouble::from(number.as_f64().unwrap_or_default())),
        },
        Json::String(text) => Box::new(CelString::from(text.clone())),
        Json::Array(items)
            if lists == Lists::Hashed
                && let Some(set) = set(items) =>
        {
            Box::new(set)
        }
        Json::Array(items) => Box::new(CelList::from(Vec::from_iter(items.iter().map(|item| from_json(item, lists))))),
        Json::Object(members) => {
            let members = members.iter().map(|(key, member)| (key.clone().into(), from_json(member, lists)));
            Box::new(CelMap::from(members.collect::<HashMap<_, _>>()))
        }
    }
}

fn set(items: &[Json]) -> Option<CelMap<'static>> {
    let mut set: HashMap<CelMapKey<'_>, Boxed> = HashMap::with_capacity(items.len());
    for item in items {
        let key = match item {
            Json::String(text) => text.clone().into(),
            Json::Null => continue,
            _ => item.as_i64().map(CelMapKey::from).or(item.as_u64().map(CelMapKey::from))?,
        };
        set.insert(key, Box::new(CelNull));
    }
    Some(set.into())
}

pub fn is_null(value: &dyn Val) -> bool {
    value.downcast_ref::<CelNull>().is_some()
}

pub fn as_text<'a>(value: &'a (dyn Val + 'a)) -> Option<&'a str> {
    value.downcast_ref::<CelString<'_>>().map(CelString::inner)
}

pub fn as_number(value: &dyn Val) -> Option<f64> {
    let whole = || value.downcast_ref::<CelInt>().map(|whole| *whole.inner() as f64);
    let unsigned = || value.downcast_ref::<CelUInt>().map(|whole| *whole.inner() as f64);
    value.downcast_ref::<CelDouble>().map(|number| *number.inner()).or_else(whole).or_else(unsigned)
}

/// A whole number is written without a fraction, since engines refuse `256.0` for a count.
pub fn to_json(value: &dyn Val) -> Result<Json, String> {
    fn convert(value: &cel::Value) -> Option<Json> {
        Some(match value {
            cel::Value::Null => Json::Null,
            cel::Value::Bool(truth) => (*truth).into(),
            cel::Value::Int(whole) => (*whole).into(),
            cel::Value::UInt(whole) => (*whole).into(),
            cel::Value::Float(whole) if whole.fract() == 0.0 && whole.abs() <= MAX_EXACT as f64 => {
                (*whole as i64).into()
            }
            cel::Value::Float(number) => serde_json::Number::from_f64(*number)?.into(),
            cel::Value::String(text) => text.as_str().into(),
            cel::Value::List(items) => items.iter().map(convert).collect::<Option<_>>()?,
            cel::Value::Map(members) => {
                let members = members.map.iter().map(|(key, member)| Some((key.to_string(), convert(member)?)));
                let mut object = Json::Object(members.collect::<Option<_>>()?);
                // A key or a hash must be the same on every replica.
                object.sort_all_objects();
                object
            }
            _ => return None,
        })
    }
    cel::Value::try_from(value).ok().as_ref().and_then(convert).ok_or_else(|| "the value cannot be JSON".to_owned())
}
