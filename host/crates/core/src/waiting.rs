//! The one order in which requests wait: by priority, then by the tenants' shares, then by age. Also the limits on
//! waiting, and the places that are kept for clients that come again.

mod aborts;
mod limits;
mod order;
mod places;
mod shares;

pub use aborts::{Abort, Abortable};
pub(crate) use limits::{HoldLimits, HoldPermit};
pub use order::{Order, Rank};
pub(crate) use places::Places;
pub use shares::{Flow, Shares};
