//! Decides whether the caller of the picker is the operator's proxy. Only that proxy may be given a worker's key.
//!
//! The proxy proves itself with a client certificate or with the picker's key. If the operator has set up neither, a
//! caller is trusted only on a port that is bound to loopback. A loopback address alone proves nothing, since a
//! sidecar passes on remote calls from one.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, StatusCode, header};

use crate::net::{ApiError, Keys, Occasional, Peer, digest};

/// Holds the picker's key, in a call's gRPC metadata or among the headers of the request that the call is about.
pub const PICKER_KEY: HeaderName = HeaderName::from_static("x-pointsman-picker-key");

const WRONG_PROOF: &str = "the proxy in front has not proved itself to the picker; it must send the key of \
                           --picker-api-key in x-pointsman-picker-key, or have a certificate from --picker-client-ca";
const NO_WAY_TO_PROVE: &str = "this request's worker needs a key, and off loopback the picker gives keys only to a \
                               proxy that proves itself; start the picker with --picker-api-key or --picker-client-ca";

pub struct Trust {
    keys: Arc<Keys>,
    checks_certificates: bool,
    listens_on_loopback: bool,
    warnings: Occasional,
}

/// What is known of a call before its first message.
pub struct Caller {
    pub peer: Peer,
    pub metadata: HeaderMap,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Trusted,
    /// The caller may have requests placed on workers that need no key.
    Anonymous,
}

impl Trust {
    pub fn new(keys: Arc<Keys>, checks_certificates: bool, listens_on_loopback: bool) -> Self {
        Self { keys, checks_certificates, listens_on_loopback, warnings: Occasional::default() }
    }

    /// Once the operator has set up a proof, a call without it is refused. `request` has the request's own headers.
    pub(super) fn admit(&self, caller: &Caller, request: &HeaderMap) -> Result<Standing, ApiError> {
        if self.keys.is_empty() && !self.checks_certificates {
            let is_local = self.listens_on_loopback && caller.peer.address.ip().to_canonical().is_loopback();
            return Ok(if is_local { Standing::Trusted } else { Standing::Anonymous });
        }
        let mut offered = [&caller.metadata, request].into_iter().filter_map(|headers| headers.get(PICKER_KEY));
        if caller.peer.has_certificate || offered.any(|key| self.keys.has(digest(key.as_bytes().trim_ascii()))) {
            return Ok(Standing::Trusted);
        }
        Err(self.refusal(caller, WRONG_PROOF))
    }

    /// Checks the very headers that the caller is about to get, so it makes no difference how a worker came by its key.
    pub(super) fn permit(&self, caller: &Caller, standing: Standing, outgoing: &HeaderMap) -> Result<(), ApiError> {
        // Every key of the gateway's is marked as sensitive, and no header that came with a call is.
        let has_worker_key = outgoing.get_all(header::AUTHORIZATION).iter().any(|value| value.is_sensitive());
        if has_worker_key && standing == Standing::Anonymous {
            return Err(self.refusal(caller, NO_WAY_TO_PROVE));
        }
        Ok(())
    }

    fn refusal(&self, caller: &Caller, cause: &str) -> ApiError {
        if self.warnings.is_due() {
            tracing::warn!(proxy = %caller.peer.address, cause, "the picker refuses a call");
        }
        ApiError::new(StatusCode::FORBIDDEN, "proxy_not_authenticated", cause)
    }
}
