//! Applies what another replica has seen, and tells all that is worth keeping to a gateway that takes over.

use std::borrow::Cow;
use std::collections::HashMap;

use super::exchange::Replicas;
use super::state::Cluster;
use crate::cluster::replicas::{Malformed, Message, ReplicaEvent};
use crate::sessions::residency::Owner;
use crate::types::{Millis, Time, Tokens};

const EVENTS_PER_MESSAGE: usize = 1024;

impl Cluster {
    pub(super) fn apply_event(&self, replica: u64, event: &ReplicaEvent<'_>, sent: Time, now: Time) {
        let slot_of = |id: &u64| self.fleet().by_id(*id).map(|worker| worker.slot());
        match event {
            ReplicaEvent::Placed { worker, uncached, session, hashes } => {
                let Some(slot) = slot_of(worker) else { return };
                let mut accounting = self.accounting.lock();
                let stamped = accounting.stamp(slot, Tokens((*uncached).into()), sent);
                if let Some(key) = session {
                    accounting.change_sessions(|sessions| sessions.place(*key, slot, sent, now));
                }
                drop(accounting);
                self.index.insert(hashes, stamped);
            }
            ReplicaEvent::Retracted { worker, kept, session, hashes } => {
                let Some(slot) = slot_of(worker) else { return };
                self.index.retract_tail(hashes, slot, *kept as usize);
                if let Some(key) = session {
                    self.accounting.lock().change_sessions(|sessions| sessions.retract(*key, slot));
                }
            }
            ReplicaEvent::SessionFinished(session) => self.accounting.lock().finish_session(*session),
            ReplicaEvent::TurnBegan { ticket, worker, turn } => {
                let Some(slot) = slot_of(worker) else { return };
                self.accounting.lock().begin_turn(Owner { replica: Some(replica), ticket: *ticket }, turn, slot, sent);
            }
            ReplicaEvent::TurnEnded { ticket, ending } => {
                self.accounting.lock().end_turn(Owner { replica: Some(replica), ticket: *ticket }, *ending, sent);
            }
            ReplicaEvent::Counted(slice) => self.counters.merge(*slice),
            ReplicaEvent::Stored(entry) => self.stored.put(*entry),
            ReplicaEvent::StoredWanted(name) if now - sent < Replicas::SILENCE => self.answer_replicas(*name),
            ReplicaEvent::Aborted(abort) if now - sent < Replicas::SILENCE => self.wait_list.abort(abort),
            ReplicaEvent::Stays { session, time } => {
                self.accounting.lock().change_residency(|residency| residency.stay_until(*session, sent + *time));
            }
            ReplicaEvent::Lends { session, time } => {
                self.accounting.lock().change_residency(|residency| residency.lend_until(*session, sent + *time));
            }
            ReplicaEvent::PlaceKept { fingerprint, waited } => self.places.keep(*fingerprint, sent - *waited, sent),
            ReplicaEvent::Flushed { worker } => {
                if let Some(worker) = self.fleet().by_id(*worker) {
                    self.forget_cache(&worker.engine);
                }
            }
            // These are too old to act on.
            ReplicaEvent::StoredWanted(_) | ReplicaEvent::Aborted(_) => {}
            // `Replicas::receive` applies these.
            ReplicaEvent::Tenant(..) | ReplicaEvent::Claims(_) => {}
        }
    }

    /// The counters, the stored things and the sessions' workers, as messages. Each comes with its age.
    pub fn export_state(&self) -> Vec<(Millis, Vec<u8>)> {
        let now = self.now();
        let ids: HashMap<_, _> =
            self.fleet().snapshot().workers.iter().map(|worker| (worker.slot().0, worker.id)).collect();
        let homes: Vec<_> = self.accounting.lock().sessions().homes().collect();

        let mut events = Vec::new();
        for (key, slot, used) in homes {
            let Some(&worker) = ids.get(&slot.0) else { continue };
            let placed = ReplicaEvent::Placed { worker, uncached: 0, session: Some(key), hashes: Cow::default() };
            events.push((now - used, placed));
        }
        let counted = self.counters.slices().map(ReplicaEvent::Counted);
        let timeless = counted.chain(self.stored.all().into_iter().map(ReplicaEvent::Stored));
        events.extend(timeless.map(|event| (Millis::ZERO, event)));

        let message = |events: &[(Millis, ReplicaEvent<'_>)]| {
            let mut message = Message::start(0, false, &[]);
            message.extend(events.iter().flat_map(|(_, event)| event.encode()));
            let age = events.last().map_or(Millis::ZERO, |(age, _)| *age);
            (age, message)
        };
        events.chunks(EVENTS_PER_MESSAGE).map(message).collect()
    }

    /// Applies one of the messages of another gateway's [`Cluster::export_state`].
    pub fn import_state(&self, age: Millis, message: &[u8]) -> Result<(), Malformed> {
        let message = Message::decode(message)?;
        let now = self.now();
        for event in &message.events {
            self.apply_event(message.replica, event, now - age, now);
        }
        Ok(())
    }
}
