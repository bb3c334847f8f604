//! A filter: while the fleet is full, requests wait in the gateway and not in the engines.
//!
//! The filter says only which workers have room. The gateway keeps the queue, and its order: higher priorities first,
//! and then the tenants by their shares. So a tenant that floods waits behind its own requests, and a quiet tenant goes
//! first.

mod capacity;

use capacity::Capacities;
use pointsman_sdk::{Filter, Kind, Request, Verdict, Workers, in_range};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
struct FairShare {
    /// Requests that a worker of weight 1 takes at a time. If this is not set, the limit is learned.
    max_in_flight: Option<f64>,
    /// The cap for a tenant that has none of its own.
    tenant_max_in_flight: Option<f64>,
    #[serde(skip)]
    capacities: Capacities,
}

impl Filter for FairShare {
    fn check(&self) -> Result<(), String> {
        in_range("max_in_flight", self.max_in_flight.unwrap_or(1.0), 1.0..=1e9)?;
        in_range("tenant_max_in_flight", self.tenant_max_in_flight.unwrap_or(1.0), 1.0..=1e9)
    }

    fn kind(&self) -> Kind {
        Kind::Room
    }

    /// With a fixed limit, it learns no capacities.
    fn is_stateless(&self) -> bool {
        self.max_in_flight.is_some()
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        if let Some(cap) = self.tenant_max_in_flight
            && request.tenant_max_in_flight().is_none()
        {
            request.cap_tenant(cap);
        }
        let has_backlog = request.tenant_held() > 0.0;
        let has_room = self.capacities.room(workers, self.max_in_flight, has_backlog);
        if has_room.contains(&false) { Verdict::Keep(has_room) } else { Verdict::KeepAll }
    }
}

pointsman_sdk::export_filter!(FairShare);

#[cfg(test)]
mod tests;
