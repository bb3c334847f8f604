//! Exchanges a login's `identitytoken` for an access token, by the OAuth 2 refresh grant.

use anyhow::{Context, ensure};
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, RegistryOperation};
use serde_json::Value;
use url::form_urlencoded;

use super::manifest::REFUSED;
use crate::net::read_answer;

const MAX_ANSWER_BYTES: usize = 1 << 20;

pub async fn exchange(
    http: &reqwest::Client,
    scheme: &str,
    reference: &Reference,
    operation: RegistryOperation,
    identity_token: &str,
) -> anyhow::Result<RegistryAuth> {
    let answer = http.get(format!("{scheme}://{}/v2/", reference.resolve_registry())).send().await?;
    let Some(header) = answer.headers().get(WWW_AUTHENTICATE) else { return Ok(RegistryAuth::Anonymous) };
    let challenges = http_auth::parse_challenges(header.to_str()?).unwrap_or_default();
    let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
    let parameter = |name: &str| {
        let (_, value) = bearer?.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.to_unescaped())
    };
    let realm = parameter("realm").context("the login has an identity token, but the registry has no token service")?;
    ensure!(scheme == "http" || realm.starts_with("https://"), "the registry's token service does not use TLS");

    let actions = if operation == RegistryOperation::Push { "pull,push" } else { "pull" };
    let form = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("grant_type", "refresh_token"), ("refresh_token", identity_token), ("client_id", "pointsman")])
        .append_pair("scope", &format!("repository:{}:{actions}", reference.repository()))
        .extend_pairs(parameter("service").map(|service| ("service", service)))
        .finish();
    let answer = http.post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form).send().await?;
    ensure!(answer.status().is_success(), REFUSED);

    let granted: Value = serde_json::from_slice(&read_answer(answer, MAX_ANSWER_BYTES).await?).unwrap_or_default();
    let token =
        granted["access_token"].as_str().or(granted["token"].as_str()).context("the token service gave no token")?;
    Ok(RegistryAuth::Bearer(token.to_owned()))
}
