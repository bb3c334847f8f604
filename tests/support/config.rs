//! A config file in a folder of its own.

use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::{Gateway, Stub, eventually};

pub const RELOADED: &str = "the config file is reloaded";

pub struct Config(pub TempDir);

impl Config {
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let config = Self(tempfile::tempdir().unwrap());
        config.write(text);
        config
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn path(&self) -> String {
        self.beside("gateway.toml").to_str().unwrap().to_owned()
    }

    /// By a rename, so that the gateway sees just the versions that a test means it to.
    pub fn write(&self, text: impl AsRef<[u8]>) {
        std::fs::write(self.beside("next"), text).unwrap();
        std::fs::rename(self.beside("next"), self.path()).unwrap();
    }

    /// Returns once every stub is healthy.
    pub async fn serve(&self, stubs: &[Stub], flags: &[&str]) -> Gateway {
        Gateway::over(stubs, &[&["--config", &self.path()], flags].concat()).await
    }

    /// Returns the row of the log that the change leads to.
    pub async fn change(&self, gateway: &Gateway, text: &str, message: &str) -> Value {
        let before = gateway.logged(message).len();
        self.write(text);
        eventually(message, async || gateway.logged(message).len() > before).await;
        gateway.logged(message).remove(before)
    }
}
