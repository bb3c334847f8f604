//! Finds a registry's login in Docker's config file, which is also what a Kubernetes pull secret holds.

use std::path::PathBuf;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use oci_client::secrets::RegistryAuth;
use serde_json::Value;

use crate::files::read_file;

#[derive(Debug, PartialEq)]
pub enum Login {
    Direct(RegistryAuth),
    /// To be exchanged for an access token.
    IdentityToken(String),
}

pub fn for_registry(registry: &str) -> anyhow::Result<Login> {
    let folder =
        std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")).filter(|path| path.exists()) else {
        return Ok(Login::Direct(RegistryAuth::Anonymous));
    };
    let config = serde_json::from_str(&read_file(&path)?).with_context(|| format!("{} is not JSON", path.display()))?;
    Ok(login(&config, registry).unwrap_or(Login::Direct(RegistryAuth::Anonymous)))
}

fn login(config: &Value, registry: &str) -> Option<Login> {
    let is_for_it = |key: &str| {
        let host = key.rsplit("://").next().unwrap_or(key).split('/').next().unwrap_or(key);
        host.eq_ignore_ascii_case(registry) || (host, registry) == ("index.docker.io", "docker.io")
    };
    let (_, entry) = config["auths"].as_object()?.iter().find(|(key, _)| is_for_it(key))?;
    if let Some(token) = entry["identitytoken"].as_str().filter(|token| !token.is_empty()) {
        return Some(Login::IdentityToken(token.to_owned()));
    }
    let joined =
        entry["auth"].as_str().and_then(|auth| String::from_utf8(BASE64_STANDARD.decode(auth.trim()).ok()?).ok());
    let apart = entry["username"].as_str().zip(entry["password"].as_str());
    let (user, password) = joined.as_deref().and_then(|joined| joined.split_once(':')).or(apart)?;
    Some(Login::Direct(RegistryAuth::Basic(user.to_owned(), password.to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = serde_json::json!({"auths": {
            "https://index.docker.io/v1/": {"auth": "YTpiOmM="},
            "Registry.example:5000": {"username": "u", "password": "p"},
        }});
        let basic = |user: &str, password: &str| Some(Login::Direct(RegistryAuth::Basic(user.into(), password.into())));
        assert_eq!(login(&config, "docker.io"), basic("a", "b:c"));
        assert_eq!(login(&config, "registry.example:5000"), basic("u", "p"));
        assert_eq!(login(&config, "registry.example"), None);
    }
}
