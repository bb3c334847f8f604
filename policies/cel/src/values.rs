//! Values, as the `cel` crate has them and as plain Rust does. Null stands for all that is absent.

use cel::common::types::{CelBool, CelDouble, CelInt, CelList, CelNull, CelString, CelUInt};
use cel::common::value::Val;

use crate::types::Type;

/// A borrowed value, during an evaluation.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Number(f64),
    Text(&'a str),
    Other(&'a (dyn Val + 'a)),
}

/// A value in a slot, in a form that both the `cel` crate and a [`Value`] can borrow.
pub enum OwnedValue {
    Null,
    Bool(CelBool),
    Number(CelDouble),
    Text(CelString<'static>),
    Other(Box<dyn Val>),
}

impl<'a> Value<'a> {
    pub fn of(val: &'a (dyn Val + 'a)) -> Self {
        if let Some(truth) = val.downcast_ref::<CelBool>() {
            Self::Bool(*truth.inner())
        } else if let Some(number) = val.downcast_ref::<CelDouble>() {
            Self::Number(*number.inner())
        } else if let Some(text) = val.downcast_ref::<CelString<'_>>() {
            Self::Text(text.inner())
        } else if val.downcast_ref::<CelNull>().is_some() {
            Self::Null
        } else {
            Self::Other(val)
        }
    }

    /// Calls `read` with this value as the `cel` crate has it.
    pub fn with_val<T>(self, read: impl FnOnce(&dyn Val) -> T) -> T {
        match self {
            Self::Null => read(&CelNull),
            Self::Bool(truth) => read(&CelBool::from(truth)),
            Self::Number(number) => read(&CelDouble::from(number)),
            Self::Text(text) => read(&CelString::from(text)),
            Self::Other(val) => read(val),
        }
    }

    /// A large whole number is rounded.
    pub fn as_number(self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(number),
            Self::Other(val) if let Some(whole) = val.downcast_ref::<CelInt>() => Some(*whole.inner() as f64),
            Self::Other(val) => val.downcast_ref::<CelUInt>().map(|whole| *whole.inner() as f64),
            _ => None,
        }
    }
}

impl OwnedValue {
    pub fn of(value: Value<'_>) -> Result<Self, String> {
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(truth) => Self::Bool(truth.into()),
            Value::Number(number) => Self::Number(number.into()),
            Value::Text(text) => Self::Text(text.to_owned().into()),
            Value::Other(val) => {
                let copy = cel::Value::try_from(val).and_then(Box::<dyn Val>::try_from);
                Self::Other(copy.map_err(|_| format!("the type {} is no value", val.get_type().name()))?)
            }
        })
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self::Other(Box::new(CelList::from(Vec::from_iter(items.into_iter().map(Self::boxed)))))
    }

    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(truth) => Value::Bool(*truth.inner()),
            Self::Number(number) => Value::Number(*number.inner()),
            Self::Text(text) => Value::Text(text.inner()),
            Self::Other(val) => Value::Other(&**val),
        }
    }

    pub fn as_val(&self) -> &dyn Val {
        match self {
            Self::Null => &CelNull,
            Self::Bool(truth) => truth,
            Self::Number(number) => number,
            Self::Text(text) => text,
            Self::Other(val) => &**val,
        }
    }

    pub fn boxed(self) -> Box<dyn Val> {
        match self {
            Self::Null => Box::new(CelNull),
            Self::Bool(truth) => Box::new(truth),
            Self::Number(number) => Box::new(number),
            Self::Text(text) => Box::new(text),
            Self::Other(val) => val,
        }
    }
}

/// A Rust type that an input can give.
pub trait Fetched: 'static {
    const IS_NULLABLE: bool = false;

    fn ty() -> Type;

    fn into_value(self) -> OwnedValue;
}

macro_rules! fetched {
    ($($rust:ty: $ty:ident, $convert:expr;)*) => {$(
        impl Fetched for $rust {
            fn ty() -> Type {
                Type::$ty
            }

            fn into_value(self) -> OwnedValue {
                $convert(self)
            }
        }
    )*};
}

/// A worker, by its place in the lists.
pub struct Position(pub u32);

fetched! {
    bool: Bool, |truth: bool| OwnedValue::Bool(truth.into());
    f64: Number, |number: f64| OwnedValue::Number(number.into());
    u32: Number, |count| f64::from(count).into_value();
    u64: Number, |id: u64| OwnedValue::Other(Box::new(CelUInt::from(id)));
    String: Text, |text: String| OwnedValue::Text(text.into());
    Position: Worker, |Position(at)| OwnedValue::Other(Box::new(CelInt::from(i64::from(at))));
}

impl<T: Fetched> Fetched for Option<T> {
    const IS_NULLABLE: bool = true;

    fn ty() -> Type {
        T::ty()
    }

    fn into_value(self) -> OwnedValue {
        self.map_or(OwnedValue::Null, T::into_value)
    }
}

impl<T: Fetched> Fetched for Vec<T> {
    fn ty() -> Type {
        Type::list(T::ty())
    }

    fn into_value(self) -> OwnedValue {
        OwnedValue::list(self.into_iter().map(T::into_value))
    }
}
