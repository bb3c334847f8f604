//! How many requests can be held, and how large their bodies can be together.

use std::sync::Arc;

use crate::request::Request;
use crate::types::{Budget, Share};

pub struct HoldLimits {
    pub requests: Arc<Budget>,
    pub bytes: Arc<Budget>,
}

/// Counts one request until it is dropped.
pub struct HoldPermit {
    _shares: [Share; 2],
}

impl HoldLimits {
    pub fn new(requests: usize, bytes: usize) -> Self {
        Self { requests: Budget::new(requests), bytes: Budget::new(bytes) }
    }

    pub fn has_room(&self, request: &Request) -> bool {
        let account = request.caller.account();
        self.requests.has_room(account, 1) && self.bytes.has_room(account, request.body_bytes)
    }

    pub fn take(&self, request: &Request) -> Option<HoldPermit> {
        let account = request.caller.account();
        let place = self.requests.take_for(account, 1)?;
        let bytes = self.bytes.take_for(account, request.body_bytes)?;
        Some(HoldPermit { _shares: [place, bytes] })
    }

    /// For a request that there was room for a moment ago, and that must not be refused.
    pub fn overdraw(&self, request: &Request) -> HoldPermit {
        let share = |budget: &Arc<Budget>, amount| {
            let mut share = budget.empty_share(request.caller.account());
            share.overdraw(amount);
            share
        };
        HoldPermit { _shares: [share(&self.requests, 1), share(&self.bytes, request.body_bytes)] }
    }
}
