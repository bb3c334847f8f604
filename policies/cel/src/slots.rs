//! The variables of a compiled expression. Each is called `@` and its position, and is filled once for all workers.

use cel::common::types::CelInt;
use cel::common::value::CowVal;
use cel::context::VariableResolver;

use crate::values::OwnedValue;

/// The variable that has the position of the worker for which the expression is being evaluated.
pub const WORKER: &str = "worker";

/// A slot's value for one request.
pub enum Filled<'a> {
    Constant(&'a OwnedValue),
    One(OwnedValue),
    Column(Vec<OwnedValue>),
    /// The slot could not be filled, which is an error only if the variable is read.
    Failed(String),
}

impl Filled<'_> {
    /// Makes a list of a column, so that a loop can read any worker's entry.
    pub fn with_column_as_list(self) -> Self {
        if let Self::Column(column) = self { Self::One(OwnedValue::list(column)) } else { self }
    }
}

pub struct Variables<'a> {
    pub slots: &'a [Filled<'a>],
    pub worker: CelInt,
}

pub fn name_of(position: usize) -> String {
    format!("@{position}")
}

pub fn position_of(name: &str) -> Option<usize> {
    name.strip_prefix('@')?.parse().ok()
}

impl<'a> Variables<'a> {
    pub fn new(slots: &'a [Filled<'a>], worker: u32) -> Self {
        Self { slots, worker: i64::from(worker).into() }
    }

    pub fn get(&self, position: usize) -> Result<&'a OwnedValue, &'a str> {
        match &self.slots[position] {
            Filled::Constant(owned) => Ok(owned),
            Filled::One(owned) => Ok(owned),
            Filled::Column(column) => Ok(&column[*self.worker.inner() as usize]),
            Filled::Failed(cause) => Err(cause),
        }
    }
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        if name == WORKER {
            return Some(CowVal::Borrowed(&self.worker));
        }
        Some(CowVal::Borrowed(self.get(position_of(name)?).ok()?.as_val()))
    }
}
