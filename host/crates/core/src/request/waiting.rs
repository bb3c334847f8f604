//! The one order in which requests wait: by priority, then by the tenants' shares, then by age. Also the limits on
//! waiting, and the places that are kept for clients that come again.

mod aborts;
mod age;
mod limits;
mod list;
mod order;
mod places;
mod shares;

pub use aborts::Abort;
pub(crate) use age::Age;
pub(crate) use limits::{HoldLimits, HoldPermit};
pub use list::{Awaited, Wait, WaitList};
pub use order::{Order, Rank};
pub(crate) use places::Places;
pub use shares::{Flow, Shares};
