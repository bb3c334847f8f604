//! The keys that flags and key files give.

use std::path::Path;

use anyhow::{Context, ensure};
use http::HeaderValue;

use super::options::SecurityOptions;
use crate::files::read_file;
use crate::net::bearer;

/// One on each line. Blank lines and comments are passed over.
pub fn read_key_file(path: &Path) -> anyhow::Result<Vec<String>> {
    let text = read_file(path)?;
    let keys: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    ensure!(!keys.is_empty(), "{} has no key", path.display());
    Ok(keys.into_iter().map(str::to_owned).collect())
}

/// An empty key is an error, since a variable that was never set would otherwise leave a port open.
fn keys(flag: &str, given: &[String], file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    let mut keys: Vec<_> = given.iter().map(|key| key.trim().to_owned()).collect();
    ensure!(keys.iter().all(|key| !key.is_empty()), "{flag} is empty");
    keys.extend(file.map(read_key_file).transpose().with_context(|| format!("{flag}-file"))?.unwrap_or_default());
    Ok(keys)
}

/// A key for a worker. Launch scripts give an empty one for an engine that needs none.
pub fn one_key(flag: &str, given: Option<&String>, file: Option<&Path>) -> anyhow::Result<Option<String>> {
    let given: Vec<_> = given.filter(|key| !key.trim().is_empty()).into_iter().cloned().collect();
    let mut keys = keys(flag, &given, file)?;
    ensure!(keys.len() <= 1, "{flag}-file: a worker is sent one key, but {} are given", keys.len());
    Ok(keys.pop())
}

/// All of them, as they are at one moment.
pub struct KeyValues {
    pub worker: Option<HeaderValue>,
    pub engine_admin: Option<HeaderValue>,
    pub client: Vec<String>,
    pub admin: Vec<String>,
}

impl SecurityOptions {
    pub fn read_keys(&self) -> anyhow::Result<KeyValues> {
        let worker = one_key("--api-key", self.api_key.as_ref(), self.api_key_file.as_deref())?;
        let engine_admin =
            one_key("--engine-admin-key", self.engine_admin_key.as_ref(), self.engine_admin_key_file.as_deref())?;
        let mut client = keys("--client-api-key", &self.client_api_key, self.client_api_key_file.as_deref())?;
        let mut admin = keys("--admin-api-key", self.admin_api_key.as_slice(), self.admin_api_key_file.as_deref())?;
        if let Some(key) = worker.as_ref().filter(|_| self.api_key_guards) {
            client.push(key.clone());
            admin.extend(admin.is_empty().then(|| key.clone()));
        }
        Ok(KeyValues {
            worker: worker.as_deref().map(bearer).transpose().context("--api-key")?,
            engine_admin: engine_admin.as_deref().map(bearer).transpose().context("--engine-admin-key")?,
            client,
            admin,
        })
    }

    pub fn key_files(&self) -> impl Iterator<Item = &Path> {
        let files =
            [&self.api_key_file, &self.engine_admin_key_file, &self.client_api_key_file, &self.admin_api_key_file];
        files.into_iter().filter_map(Option::as_deref)
    }
}
