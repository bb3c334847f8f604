//! A shared limit on a count or a number of bytes, taken in shares that return themselves.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Debug)]
pub struct Budget {
    used: AtomicUsize,
    limit: usize,
}

#[derive(Debug)]
pub struct Share {
    budget: Arc<Budget>,
    amount: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::SeqCst)
    }

    pub fn has_room(&self, amount: usize) -> bool {
        self.used().saturating_add(amount) <= self.limit
    }

    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        let mut share = self.overdraw(0);
        share.grow(amount).then_some(share)
    }

    /// See [`Share::overdraw`].
    pub fn overdraw(self: &Arc<Self>, amount: usize) -> Share {
        let mut share = Share { budget: self.clone(), amount: 0 };
        if amount > 0 {
            share.overdraw(amount);
        }
        share
    }
}

impl Share {
    /// Takes `amount` more, if it fits.
    pub fn grow(&mut self, amount: usize) -> bool {
        let within = |used: usize| used.checked_add(amount).filter(|&total| total <= self.budget.limit);
        let fits = self.budget.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, within).is_ok();
        self.amount += if fits { amount } else { 0 };
        fits
    }

    /// Takes `amount` more even past the limit, for memory that is in use already. Others are then refused sooner.
    pub fn overdraw(&mut self, amount: usize) {
        self.budget.used.fetch_add(amount, Ordering::SeqCst);
        self.amount += amount;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.amount, Ordering::SeqCst);
    }
}
