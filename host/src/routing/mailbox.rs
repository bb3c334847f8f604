//! What waits for a lane's policy: requests, outcomes and orders. Posting never waits for the policy.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::tenure::Order;
use super::{Placement, Ticket};
use crate::budget::Share;
use crate::policy::Outcome;

/// A ticket whose answer will come later.
pub struct Waiter {
    pub ticket: Ticket,
    pub reply: oneshot::Sender<Placement>,
    pub arrived_ms: f64,
    /// The number that the policy last held it with.
    pub priority: f64,
    /// Its part of the limits on held requests, once it has been held.
    pub seat: Option<[Share; 2]>,
}

/// How a ticket ended, for the instance with this serial number.
pub struct Ending {
    pub serial: u64,
    pub request_id: Arc<str>,
    pub outcome: Outcome,
}

#[derive(Default)]
struct Mail {
    arrivals: VecDeque<Box<Waiter>>,
    endings: Vec<Ending>,
    orders: Vec<Order>,
    rung: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Mailbox {
    mail: Mutex<Mail>,
    bell: Condvar,
    has_orders: AtomicBool,
}

impl Mailbox {
    /// Any number of posts before the lane next looks wake it once.
    fn post<T>(&self, put: impl FnOnce(&mut Mail) -> T) -> T {
        let mut mail = self.mail.lock();
        let result = put(&mut mail);
        mail.rung = true;
        drop(mail);
        self.bell.notify_one();
        result
    }

    pub fn ring(&self) {
        self.post(|_| ());
    }

    /// Gives the waiter back if the lane has been removed.
    pub fn arrive(&self, waiter: Box<Waiter>) -> Option<Box<Waiter>> {
        self.post(|mail| {
            if mail.closed {
                return Some(waiter);
            }
            mail.arrivals.push_back(waiter);
            None
        })
    }

    pub fn order(&self, order: Order) {
        self.post(|mail| {
            if !mail.closed {
                mail.orders.push(order);
                self.has_orders.store(true, Ordering::Release);
            }
        });
    }

    pub fn close(&self) {
        self.post(|mail| mail.closed = true);
    }

    pub fn is_closed(&self) -> bool {
        self.mail.lock().closed
    }

    pub fn has_orders(&self) -> bool {
        self.has_orders.load(Ordering::Acquire)
    }

    pub fn take_orders(&self) -> Vec<Order> {
        let mut mail = self.mail.lock();
        self.has_orders.store(false, Ordering::Release);
        std::mem::take(&mut mail.orders)
    }

    pub fn take_endings(&self) -> Vec<Ending> {
        std::mem::take(&mut self.mail.lock().endings)
    }

    pub fn arrivals(&self) -> usize {
        self.mail.lock().arrivals.len()
    }

    pub fn next_arrival(&self) -> Option<Box<Waiter>> {
        self.mail.lock().arrivals.pop_front()
    }

    /// Waits until something has been posted since the last wait, or for `at_most`. Says which it was.
    pub fn wait(&self, at_most: Duration) -> bool {
        let mut mail = self.mail.lock();
        if !mail.rung && !at_most.is_zero() {
            self.bell.wait_for(&mut mail, at_most);
        }
        std::mem::take(&mut mail.rung)
    }
}

/// Tells an instance how a ticket ended. It does so when dropped, and so exactly once on every path.
pub struct Observer {
    mailbox: Weak<Mailbox>,
    serial: u64,
    request_id: Arc<str>,
    pub outcome: Outcome,
}

impl Observer {
    pub fn new(mailbox: &Arc<Mailbox>, serial: u64, ticket: &Ticket) -> Self {
        let outcome = Outcome { ticket: ticket.number, ..Outcome::default() };
        Self { mailbox: Arc::downgrade(mailbox), serial, request_id: ticket.request.id.clone(), outcome }
    }

    pub fn is_for(&self, mailbox: &Arc<Mailbox>, serial: u64) -> bool {
        self.serial == serial && self.mailbox.as_ptr() == Arc::as_ptr(mailbox)
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        if let Some(mailbox) = self.mailbox.upgrade() {
            let ending = Ending { serial: self.serial, request_id: self.request_id.clone(), outcome: self.outcome };
            mailbox.post(|mail| mail.endings.push(ending));
        }
    }
}
