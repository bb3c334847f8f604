//! What the operator asks for: flags, the environment, the config file, and other routers' command lines.

pub mod about;
pub mod entry;
pub mod file;
pub mod filters;
pub mod keys;
pub mod layer;
mod models;
pub mod options;
mod other_routers;
pub mod plan;
mod rate_limits;
pub mod resolved;
pub mod secrets;
mod sections;
pub mod settings;
pub mod source;
pub mod tenants;
pub mod values;
