//! What is known of a value before any request has come.

use std::fmt;

use serde_json::Value as Json;

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Bool,
    /// A `double`, unless it is a whole number that a `double` cannot hold.
    Number,
    Text,
    /// A position in the workers' lists.
    Worker,
    List(Box<Type>),
    Map,
    Null,
    /// Known only when it is evaluated, as the members of a body are.
    Any,
}

impl Type {
    pub fn list(of: Self) -> Self {
        Self::List(Box::new(of))
    }

    pub fn of(json: &Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(_) => Self::Bool,
            Json::Number(_) => Self::Number,
            Json::String(_) => Self::Text,
            Json::Array(items) => Self::list(items.iter().map(Self::of).fold(Self::Null, Self::or)),
            Json::Object(_) => Self::Map,
        }
    }

    /// Whether one value could be of both types.
    pub fn fits(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any | Self::Null, _) | (_, Self::Any | Self::Null) => true,
            (Self::List(own), Self::List(other)) => own.fits(other),
            _ => self == other,
        }
    }

    /// The type of a value that can have either of the two types.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, known) | (known, Self::Null) => known,
            (Self::List(own), Self::List(other)) => Self::list(own.or(*other)),
            (own, other) if own == other => own,
            _ => Self::Any,
        }
    }

    /// The type of a list's items or a map's keys. None if this type has neither.
    pub fn item(&self) -> Option<Self> {
        match self {
            Self::List(item) => Some(Self::clone(item)),
            Self::Map | Self::Any | Self::Null => Some(Self::Any),
            _ => None,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Bool => "true or false",
            Self::Number => "a number",
            Self::Text => "text",
            Self::Worker => "a worker",
            Self::List(_) => "a list",
            Self::Map => "a map",
            Self::Null => "null",
            Self::Any => "any value",
        })
    }
}
