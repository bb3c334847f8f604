//! Decides which of this replica's claims to places under a cap are granted.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use super::{Counts, TenantLoads};
use crate::types::{Millis, Signal, Time};

/// A claim that has not been read back by then shows that the link is down.
const PATIENCE: Millis = Millis(500.0);

/// A place under a tenant's cap that another replica may have taken first. Its request is not sent until it is granted.
pub struct Claim {
    number: u64,
    tenant: u64,
    cap: u32,
    made: Time,
    is_granted: OnceLock<bool>,
    signal: Signal,
}

impl Claim {
    /// Answers the claim, and returns the answer that stands, which is the first.
    pub(super) fn answer(&self, is_granted: bool) -> bool {
        let stands = *self.is_granted.get_or_init(|| is_granted);
        self.signal.wake();
        stands
    }

    /// None until the claim has been answered.
    pub fn is_granted(&self) -> Option<bool> {
        self.is_granted.get().copied()
    }

    pub fn poll_granted(&self, cx: &Context<'_>) -> Poll<bool> {
        self.signal.set_waker(cx.waker());
        self.is_granted().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Counts {
    /// None if there is nobody to ask.
    pub(super) fn claim(&mut self, tenant: u64, cap: u32, now: Time) -> Option<Arc<Claim>> {
        let link = self.link.as_mut().filter(|link| !link.is_down)?;
        link.claims_made += 1;
        let claim = Arc::new(Claim {
            number: link.claims_made,
            tenant,
            cap,
            made: now,
            is_granted: OnceLock::new(),
            signal: Signal::default(),
        });
        link.claims.push_back(claim.clone());
        Some(claim)
    }

    /// Answers the claims up to that number, by what is known now.
    fn answer_claims(&mut self, last: u64) {
        while let Some(link) = &mut self.link
            && let Some(claim) = link.claims.pop_front_if(|claim| claim.number <= last)
        {
            let elsewhere: u64 = self.of_others(claim.tenant).map(|(_, state)| state.load.in_flight).sum();
            let part = self.part_of(claim.cap);
            let Some(own) = self.own.get_mut(&claim.tenant) else { continue };
            let granted = own.state.load.in_flight - own.ungranted;
            if claim.answer(granted + elsewhere < u64::from(claim.cap) && granted < part) {
                own.ungranted -= 1;
            }
        }
    }

    pub(super) fn check_link(&mut self, silent_since: Time, now: Time) {
        let Some(link) = &mut self.link else { return };
        if link.heard < silent_since || link.claims.front().is_some_and(|oldest| now - oldest.made > PATIENCE) {
            let was_up = !std::mem::replace(&mut link.is_down, true);
            self.answer_claims(u64::MAX);
            if was_up {
                self.wake_all();
            }
        }
    }
}

impl TenantLoads {
    /// This replica has read a message of its own, which was sent `age` ago with the claims up to that number.
    pub(crate) fn heard_own(&self, last_claim: u64, age: Millis, now: Time) {
        let counts = &mut *self.0.lock();
        counts.answer_claims(last_claim);
        let replicas = counts.others.len() as u64 + 1;
        if age < PATIENCE
            && let Some(link) = &mut counts.link
        {
            link.heard = now;
            link.replicas = replicas;
            if std::mem::take(&mut link.is_down) {
                counts.wake_all();
            }
        }
    }
}
