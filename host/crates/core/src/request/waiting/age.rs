//! How long a request has waited, as a key to sort by.

use crate::types::Time;

/// Orders a request among its equals: when it began to wait, and its first ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Age {
    pub since: Time,
    pub ticket: u64,
}
