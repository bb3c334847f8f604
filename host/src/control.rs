//! Everything that changes a running gateway: its workers, its policies, its keys and its engines.

pub mod broadcast;
pub mod certificates;
mod changes;
mod desired;
pub mod discovered;
pub mod journal;
pub mod keys;
mod loader;
mod members;
mod orders;
mod policy_files;
mod pulled;
mod reconcile;
mod record;
pub mod reload;
mod seen;
#[cfg(test)]
mod simulation;
mod spec;
pub mod storage;
mod store;
pub mod tenant_keys;
mod upkeep;

pub use changes::ChangeError;
pub use loader::{Loader, admission, limits, open, open_spec};
pub use members::Members;
pub use policy_files::{Loaded, PolicyFiles};
pub use reconcile::validate;
pub use record::{Place, TrialStatus};
pub use store::{Applied, Bundle, Change, Replica, Storage, Store, StoreError};
pub use upkeep::{Notice, Upkeep};
