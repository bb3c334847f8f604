//! Everything that changes a running gateway: its workers, its policies, its keys and its engines.

pub mod broadcast;
pub mod discovered;
pub mod journal;
pub mod keys;
mod lineup;
mod live;
mod loader;
mod members;
mod policy_files;
mod pulled;
mod record;
pub mod reload;
mod state_dir;
mod store;
pub mod tenant_keys;
pub mod trials;

pub use lineup::{Change, ChangeError, Place};
pub use loader::{Loader, admission, open};
pub use members::Members;
pub use policy_files::PolicyFiles;
pub use store::{PolicyStore, Replica, StoreError};
