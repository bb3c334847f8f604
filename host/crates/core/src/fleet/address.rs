//! Where a worker is: a base URL, which alone builds requests, and a data-parallel rank beside it.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use base64::Engine as _;
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use url::Url;

/// Well above the largest data-parallel deployments.
pub const MAX_RANKS: u32 = 1024;

/// An engine's URL, without credentials, rank or trailing slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BaseUrl {
    text: String,
    /// Without brackets, for an IPv6 address too.
    pub host: String,
    pub port: u16,
    pub tls: bool,
    /// The value of the `Host` header.
    pub authority: HeaderValue,
    /// The path before the engine's own routes; usually empty.
    pub prefix: String,
}

impl BaseUrl {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// None unless its host is an IP address.
    pub fn socket(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.host.parse().ok()?, self.port))
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The only engines that a request may go to.
#[derive(Default)]
pub struct Subset {
    pub sockets: HashSet<SocketAddr>,
    /// Hosts that are allowed on any port.
    pub hosts: HashSet<IpAddr>,
}

impl Subset {
    pub fn has(&self, engine: &BaseUrl) -> bool {
        engine.socket().is_some_and(|socket| self.sockets.contains(&socket) || self.hosts.contains(&socket.ip()))
    }
}

/// A worker URL as the operator typed it, taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub base: BaseUrl,
    pub rank: Option<u32>,
    /// `Basic` credentials, when the URL had a user and password.
    pub authorization: Option<HeaderValue>,
}

/// The URL itself is left out, since it may hold a password.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AddressError {
    #[error("not a worker URL ({0}); write it as http://HOST:PORT, or http://HOST:PORT@RANK for one rank")]
    Malformed(#[from] url::ParseError),
    #[error("workers are reached over http:// or https://, not {0}://")]
    Scheme(String),
    #[error("a worker URL takes no query or fragment")]
    Query,
    #[error("the rank after @ must be a whole number below {MAX_RANKS}")]
    Rank,
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(typed: &str) -> Result<Self, AddressError> {
        let typed = typed.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}'));
        let (rest, rank) = split_rank(typed)?;
        let url = if rest.contains("://") { Url::parse(rest) } else { Url::parse(&format!("http://{rest}")) }?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(AddressError::Scheme(url.scheme().to_owned()));
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err(AddressError::Query);
        }

        let authority = &url[url::Position::BeforeHost..url::Position::AfterPort];
        // An OpenAI client's base URL ends in /v1, which the routes that we forward already have.
        let path = url.path().trim_end_matches('/');
        let prefix = path.strip_suffix("/v1").unwrap_or(path);
        let base = BaseUrl {
            text: format!("{}://{authority}{prefix}", url.scheme()),
            host: url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default().unwrap_or_default(),
            tls: url.scheme() == "https",
            authority: HeaderValue::from_str(authority).map_err(|_| url::ParseError::InvalidDomainCharacter)?,
            prefix: prefix.to_owned(),
        };
        Ok(Self { base, rank, authorization: basic_credentials(&url) })
    }
}

/// Splits off `@RANK` before a URL parser can read everything ahead of it as user info.
fn split_rank(typed: &str) -> Result<(&str, Option<u32>), AddressError> {
    let Some((rest, after)) = typed.rsplit_once('@') else { return Ok((typed, None)) };
    let after = after.trim_end_matches('/');
    let after = after.strip_suffix("/v1").unwrap_or(after);
    // A host that follows a password has a letter, a colon or the three dots of an IPv4 address.
    let is_host = after.contains(|c: char| c.is_alphabetic() || c == ':') || after.matches('.').count() == 3;
    match after.parse() {
        Ok(rank) if rank < MAX_RANKS => Ok((rest, Some(rank))),
        _ if is_host => Ok((typed, None)),
        _ => Err(AddressError::Rank),
    }
}

fn basic_credentials(url: &Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let encoded = base64::engine::general_purpose::STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>());
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(typed: &str) -> (String, Option<u32>) {
        let address: Address = typed.parse().unwrap();
        (address.base.to_string(), address.rank)
    }

    #[test]
    fn spellings_of_one_url_agree() {
        for typed in ["http://a:8000", "a:8000", " HTTP://A:8000/ ", "http://a:8000/v1", "\"a:8000/v1/\""] {
            assert_eq!(parsed(typed), ("http://a:8000".into(), None), "{typed}");
        }
        assert_eq!(parsed("https://[::1]:443/llm/v1"), ("https://[::1]/llm".into(), None));
    }

    #[test]
    fn a_rank_is_never_read_as_a_host() {
        for typed in ["http://a:8100@1", "a:8100/@1", "http://a:8100@1/", "http://u:p@a:8100@1", "a:8100@1/v1"] {
            assert_eq!(parsed(typed), ("http://a:8100".into(), Some(1)), "{typed}");
        }
        for typed in ["http://a:8100@", "http://a:8100@-1", "http://a:8100@1.5", "http://a:8100@99999"] {
            assert_eq!(typed.parse::<Address>(), Err(AddressError::Rank), "{typed}");
        }
    }

    #[test]
    fn credentials_leave_the_url() {
        let address: Address = "http://u:p%40ss@10.0.0.1".parse().unwrap();
        assert_eq!(address.base.as_str(), "http://10.0.0.1");
        assert_eq!(address.authorization.unwrap(), "Basic dTpwQHNz");
    }

    #[test]
    fn any_accepted_url_reads_back_as_itself() {
        let parts = ["http://", "a", "b.c", ":", "80", "@", "1", "/", "[::1]", " ", "%41", "é", "?"];
        let mut rng = fastrand::Rng::with_seed(1);
        let typed = (0..20_000).map(|_| (0..rng.usize(1..7)).filter_map(|_| rng.choice(parts)).collect::<String>());
        let accepted: Vec<Address> = typed.filter_map(|typed| typed.parse().ok()).collect();
        assert!(accepted.len() > 1000);
        for Address { base, .. } in accepted.into_iter().filter(|address| !address.base.prefix.contains('@')) {
            assert_eq!(base.as_str().parse::<Address>().unwrap().base, base);
        }
    }
}
