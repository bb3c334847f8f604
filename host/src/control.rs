//! Everything that changes a running gateway: its workers, its policies, its keys and its engines.

pub mod broadcast;
pub mod discovered;
pub mod keys;
mod loader;
mod members;
mod policy_files;
mod pulled;
pub mod reload;
mod store;

pub use loader::{Loader, open};
pub use members::Members;
pub use policy_files::PolicyFiles;
pub use store::{Change, PolicyStore, StoreError};
