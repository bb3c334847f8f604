//! Decides until when a session that pauses stays resident.

use super::Residency;
use crate::sessions::residency::footprint::Part;
use crate::sessions::residency::habits::Habits;
use crate::sessions::residency::leaving::LastUse;
use crate::sessions::residency::session::{Session, Stay};
use crate::types::{Millis, Time};

impl Residency {
    /// The longest that it pays to keep room for a session whose next turn has arrived, and waits for something else.
    pub fn patience(&self, model: u64) -> Millis {
        self.habits.get(&model).map_or(Millis::ZERO, Habits::refill)
    }

    /// Keeps a paused session resident until then. Returns false if the session is not resident and paused.
    pub fn stay_until(&mut self, id: u64, until: Time) -> bool {
        let Some(stay) = self.paused_stay(id) else { return false };
        stay.lends_until = None;
        self.change(id, |table, session| table.set_deadline(id, session, Some(until)));
        true
    }

    /// Has a paused session lend its room from the end of its stay until then. Returns false if the session is not
    /// resident and paused.
    pub fn lend_until(&mut self, id: u64, until: Time) -> bool {
        let Some(stay) = self.paused_stay(id) else { return false };
        stay.lends_until = Some(until);
        true
    }

    fn paused_stay(&mut self, id: u64) -> Option<&mut Stay> {
        self.sessions.peek_mut(&id).filter(|session| session.in_flight == 0)?.stay.as_mut()
    }

    fn end_stay(&mut self, id: u64, session: &mut Session) {
        let Some(until) = session.stay.as_mut().and_then(|stay| stay.lends_until.take()) else {
            self.vacate(id, session);
            return;
        };

        let cache = &mut self.caches[session.slot];
        cache.footprint.replace(session.part(), Part { is_lent: true, ..session.part() });
        cache.leaving.resumed(LastUse { at: session.used, id });
        self.changed.push(session.slot);
        if let Some(stay) = &mut session.stay {
            stay.is_lent = true;
        }
        self.set_deadline(id, session, Some(until));
    }

    pub(super) fn set_deadline(&mut self, id: u64, session: &mut Session, until: Option<Time>) {
        let Some(stay) = &mut session.stay else { return };
        if let Some(earlier) = std::mem::replace(&mut stay.until, until) {
            self.deadlines.remove(&(earlier, id));
        }
        if let Some(until) = until {
            self.deadlines.insert((until, id));
        }
    }

    pub fn next_due(&self) -> Option<Time> {
        self.deadlines.first().map(|(until, _)| *until)
    }

    /// Says whether any room has come free.
    pub fn expire(&mut self, now: Time) -> bool {
        let is_due = self.next_due().is_some_and(|until| until <= now);
        while let Some(&(_, id)) = self.deadlines.first().filter(|(until, _)| *until <= now) {
            self.deadlines.pop_first();
            self.change(id, |table, session| table.end_stay(id, session));
        }

        if let Some((&id, oldest)) = self.sessions.peek_lru()
            && oldest.in_flight == 0
            && now - oldest.used > self.max_idle
        {
            self.forget(id);
        }
        is_due
    }
}
