//! Finds a registry's login in Docker's config file, which is also what a Kubernetes pull secret holds.

use std::cmp::Reverse;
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

pub fn for_repository(registry: &str, repository: &str) -> anyhow::Result<Login> {
    let folder =
        std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")).filter(|path| path.exists()) else {
        return Ok(Login::Direct(RegistryAuth::Anonymous));
    };
    let config = serde_json::from_str(&read_file(&path)?).with_context(|| format!("{} is not JSON", path.display()))?;
    Ok(login(&config, registry, repository).unwrap_or(Login::Direct(RegistryAuth::Anonymous)))
}

/// If a key of `auths` covers the repository, the length of the path that it names. A key may be `HOST/PATH`.
fn covered_path_length(key: &str, registry: &str, repository: &str) -> Option<usize> {
    let address = key.split_once("://").map_or(key, |(_, address)| address);
    let mut segments = address.split('/').filter(|segment| !segment.is_empty()).peekable();
    let host = segments.next()?;
    // Docker writes the version of the registry's API after the host.
    segments.next_if(|segment| ["v1", "v2"].contains(segment));
    let path: Vec<_> = segments.collect();
    let is_for_registry = host.eq_ignore_ascii_case(registry) || (host, registry) == ("index.docker.io", "docker.io");
    (is_for_registry && repository.split('/').collect::<Vec<_>>().starts_with(&path)).then_some(path.len())
}

/// The login with the longest path that covers the repository, as a kubelet would choose first.
fn login(config: &Value, registry: &str, repository: &str) -> Option<Login> {
    let entries = config["auths"].as_object()?.iter();
    let covering = entries.filter_map(|(key, entry)| Some((covered_path_length(key, registry, repository)?, entry)));
    let (_, entry) = covering.min_by_key(|(length, _)| Reverse(*length))?;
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
    fn a_login_goes_only_to_its_own_registry_and_path() {
        let config = serde_json::json!({"auths": {
            "https://index.docker.io/v1/": {"auth": "YTpiOmM="},
            "Registry.example:5000": {"username": "u", "password": "p"},
            "registry.example:5000/team": {"username": "team", "password": "p"},
            "https://registry.example:5000/v2/team/inner/": {"username": "inner", "password": "p"},
            "other.example/team": {"username": "team", "password": "p"},
        }});
        let basic = |user: &str, password: &str| Some(Login::Direct(RegistryAuth::Basic(user.into(), password.into())));
        for (registry, repository, expected) in [
            ("docker.io", "library/mine", basic("a", "b:c")),
            ("registry.example:5000", "teams/mine", basic("u", "p")),
            ("registry.example:5000", "team/mine", basic("team", "p")),
            ("registry.example:5000", "team/inner", basic("inner", "p")),
            ("registry.example", "mine", None),
            ("other.example", "rivals/mine", None),
        ] {
            assert_eq!(login(&config, registry, repository), expected, "{registry}/{repository}");
        }
    }
}
