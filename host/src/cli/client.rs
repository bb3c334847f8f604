//! The client with which commands reach a running gateway's admin port.

use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use http::{HeaderMap, Method, StatusCode, header};
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::output::Page;
use crate::config::keys::read_key_file;
use crate::net::{ErrorReply, ReadError, bearer, read_answer, tls};

const DEFAULT_PORT: u16 = 29000;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// Far above 256 decisions among 1,024 workers.
const MAX_ANSWER_BYTES: usize = 512 << 20;

#[derive(Args)]
#[command(next_help_heading = "Gateway")]
pub struct AdminOptions {
    /// The gateway's admin port; the scheme is optional
    #[arg(long, env = "POINTSMAN_ADMIN_URL", default_value = "http://127.0.0.1:29000", value_name = "URL")]
    admin_url: String,
    /// In place of that URL's host
    #[arg(long, value_name = "HOST")]
    admin_host: Option<String>,
    /// In place of that URL's port
    #[arg(long, value_name = "PORT")]
    admin_port: Option<u16>,
    /// The gateway's admin key
    #[arg(long, env = "POINTSMAN_ADMIN_API_KEY", hide_env_values = true, value_name = "KEY")]
    admin_api_key: Option<String>,
    /// A file whose first key is sent instead
    #[arg(long, value_name = "FILE")]
    admin_api_key_file: Option<PathBuf>,
    /// An authority to trust for https, beside the system's, in PEM; repeatable
    #[arg(long, value_name = "FILE")]
    ca_cert_path: Vec<PathBuf>,
    /// Print the gateway's JSON
    #[arg(long)]
    json: bool,
}

impl AdminOptions {
    pub fn client(&self) -> anyhow::Result<Client> {
        let mut headers = HeaderMap::new();
        if let Some(key) = self.key()? {
            headers.insert(header::AUTHORIZATION, bearer(&key)?);
        }
        let http = tls::direct_client(tls::client(&self.ca_cert_path)?).default_headers(headers);
        Ok(Client { base: self.url()?, http: http.connect_timeout(CONNECT_TIMEOUT).timeout(ANSWER_TIMEOUT).build()? })
    }

    pub fn wants_json(&self) -> bool {
        self.json
    }

    /// Prints an answer as it came, or as `describe` lays it out.
    pub fn print<T: DeserializeOwned>(&self, answer: Value, describe: impl FnOnce(&mut Page, T)) -> anyhow::Result<()> {
        let reply = T::deserialize(&answer).context("the answer is not a gateway's; check --admin-url")?;
        if self.json {
            return Page::json(&answer)?.print();
        }
        let mut page = Page::default();
        describe(&mut page, reply);
        page.print()
    }

    /// Errors leave the URL out, since it may hold a password.
    fn url(&self) -> anyhow::Result<Url> {
        let typed = self.admin_url.trim();
        let url = if typed.contains("://") { Url::parse(typed) } else { url_of_bare_address(typed) };
        let mut url = url.context("--admin-url must be like http://HOST:PORT")?;
        ensure!(matches!(url.scheme(), "http" | "https"), "--admin-url must start with http:// or https://");
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "--admin-url takes no user; use --admin-api-key"
        );
        ensure!(url.query().is_none() && url.fragment().is_none(), "--admin-url takes no query or fragment");
        if let Some(host) = &self.admin_host {
            let host = host.parse::<Ipv6Addr>().map_or_else(|_| host.clone(), |address| format!("[{address}]"));
            let expected = "--admin-host must be a host alone";
            url::Host::parse(&host).context(expected)?;
            url.set_host(Some(&host)).context(expected)?;
        }
        if self.admin_port.is_some() {
            _ = url.set_port(self.admin_port);
        }
        Ok(url)
    }

    fn key(&self) -> anyhow::Result<Option<String>> {
        let Some(path) = &self.admin_api_key_file else {
            return Ok(self.admin_api_key.clone().filter(|key| !key.trim().is_empty()));
        };
        Ok(read_key_file(path).context("--admin-api-key-file")?.into_iter().next())
    }
}

/// For `HOST` or `HOST:PORT`.
fn url_of_bare_address(typed: &str) -> Result<Url, url::ParseError> {
    // Under a scheme with no port of its own, a typed `:80` is kept.
    let port = Url::parse(&format!("admin://{typed}"))?.port().unwrap_or(DEFAULT_PORT);
    let mut url = Url::parse(&format!("http://{typed}"))?;
    _ = url.set_port(Some(port));
    Ok(url)
}

/// A gateway answered, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

pub struct Client {
    base: Url,
    http: reqwest::Client,
}

impl Client {
    /// For the route `/admin/` and then `segments`, which may hold any character.
    pub fn request(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        self.at(method, &[&["admin"], segments].concat())
    }

    /// For any route of the admin port.
    pub fn at(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        self.http.request(method, url)
    }

    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        let base = &self.base;
        let unreachable = |error: reqwest::Error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow!("no answer from {base}: {cause}. Is a gateway running, and is that its admin port (--admin-url)?")
        };
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        let body = read_answer(response, MAX_ANSWER_BYTES).await.map_err(|error| match error {
            ReadError::TooLarge => anyhow!("{base} sent more than {MAX_ANSWER_BYTES} bytes"),
            ReadError::Broken(cause) => unreachable(cause),
        })?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();

        // Any other 404 is about the route itself, or comes from the public port.
        let is_missing_item = |code: &str| code.ends_with("_not_found") && code != "model_not_found";
        match ErrorReply::deserialize(&answer).map(|reply| reply.error) {
            Err(_) if status.is_success() && answer.is_object() => Ok(answer),
            // The routes that manage the fleet have errors of their own shape.
            Err(_)
                if answer["code"].is_string()
                    && let Some(message) = answer["error"].as_str() =>
            {
                bail!(Refused(message.to_owned()))
            }
            Ok(error) if error.code == "invalid_admin_key" => bail!(Refused(format!(
                "{base} needs its admin key; give the right one with --admin-api-key or POINTSMAN_ADMIN_API_KEY"
            ))),
            Ok(error) if status != StatusCode::NOT_FOUND || is_missing_item(&error.code) => {
                bail!(Refused(error.message))
            }
            _ => bail!("{base} answered {status}, and not as a gateway's admin port does; check --admin-url"),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: AdminOptions,
    }

    fn url(flags: &str) -> anyhow::Result<String> {
        Command::parse_from(format!("x --admin-url {flags}").split(' ')).options.url().map(String::from)
    }

    #[test]
    fn an_address_is_understood_however_it_is_given() {
        for (flags, expected) in [
            ("gateway", "http://gateway:29000/"),
            ("gateway:80", "http://gateway/"),
            ("[::1]:9", "http://[::1]:9/"),
            ("https://gateway/pointsman", "https://gateway/pointsman"),
            ("https://gateway:1 --admin-host ::1 --admin-port 2", "https://[::1]:2/"),
        ] {
            assert_eq!(url(flags).unwrap(), expected);
        }
        for flags in ["ftp://gateway", "user:secret@gateway", "gateway:port", "gateway?a", "a --admin-host b:1"] {
            assert!(!format!("{:#}", url(flags).unwrap_err()).contains("secret"));
        }
    }
}
