//! When each row is sent: at its own time, or by agents that wait for each reply before they go on.

use std::collections::{HashMap, VecDeque};

use crate::engine::EngineModel;
use crate::schedule::Schedule;
use crate::trace::{Row, chain};

/// Agents begin this far apart, since real ones never start at the same instant.
const STAGGER_MS: f64 = 1000.0;

/// Clients that wait for each reply.
#[derive(Clone, Copy)]
pub struct Agents {
    pub count: usize,
    /// A longer pause is cut to this.
    pub max_pause_ms: Option<f64>,
}

/// Rows that are sent together, after a pause.
struct Turn {
    pause_ms: f64,
    rows: Vec<usize>,
}

#[derive(Default)]
struct Session {
    turns: VecDeque<Turn>,
    unanswered: usize,
    began_ms: f64,
}

/// A row that is sent after another's reply and a pause.
struct Follower {
    row: usize,
    pause_ms: f64,
}

#[derive(Default)]
pub struct Arrivals {
    due: Schedule,
    /// By the row whose reply each waits for.
    followers: HashMap<usize, Follower>,
    sessions: Vec<Session>,
    /// For each row, its position in `sessions`.
    session_of: Vec<usize>,
    /// How many sessions have begun.
    begun: usize,
    /// How long each finished session took.
    pub session_ms: Vec<f64>,
}

impl Arrivals {
    /// A row that follows a reply is sent after its pause, and any other at its own time.
    pub fn as_recorded(rows: &[Row]) -> Self {
        let mut arrivals = Self::default();
        let mut last_turns = HashMap::new();
        for (at, row) in rows.iter().enumerate() {
            let before = match row.session {
                Some(session) => last_turns.insert(session, at),
                None => None,
            };
            if row.follows_reply
                && let Some(before) = before
            {
                arrivals.followers.insert(before, Follower { row: at, pause_ms: row.pause_ms.unwrap_or(0.0) });
            } else {
                arrivals.due.insert(row.at_ms, at);
            }
        }
        arrivals
    }

    /// Puts off what is due by up to its mean gap, and at most a second. Rows that are due together stay so.
    pub fn jitter(&mut self, seed: u64) {
        let most_ms = self.due.mean_gap_ms().min(1000.0);
        self.due.shift(|at_ms| at_ms + fastrand::Rng::with_seed(chain(seed, at_ms.to_bits())).f64() * most_ms);
    }

    /// Each agent plays one session after another. A row without a session is a session by itself.
    pub fn by_agents(rows: &[Row], agents: Agents, engine: EngineModel) -> Self {
        let mut arrivals = Self::default();
        let mut numbers = HashMap::new();
        for (at, row) in rows.iter().enumerate() {
            let next = arrivals.sessions.len();
            let number = match row.session {
                Some(session) => *numbers.entry(session).or_insert(next),
                None => next,
            };
            if number == next {
                arrivals.sessions.push(Session::default());
            }
            arrivals.session_of.push(number);

            let turns = &mut arrivals.sessions[number].turns;
            let last = turns.back().map(|turn| &rows[turn.rows[0]]);
            let is_same_turn = last.is_some_and(|last| last.at_ms == row.at_ms && last.blocks == row.blocks);
            if is_same_turn && let Some(turn) = turns.back_mut() {
                turn.rows.push(at);
            } else {
                let pause_ms = last.map_or(0.0, |last| pause_between(last, row, engine));
                turns.push_back(Turn {
                    pause_ms: pause_ms.min(agents.max_pause_ms.unwrap_or(f64::MAX)),
                    rows: vec![at],
                });
            }
        }

        for agent in 0..agents.count.min(arrivals.sessions.len()) {
            arrivals.begin(agent as f64 * STAGGER_MS);
        }
        arrivals
    }

    pub fn next_ms(&self) -> Option<f64> {
        self.due.next_ms()
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.due.pop()
    }

    /// The row has its whole reply, or was refused.
    pub fn answered(&mut self, row: usize, now_ms: f64) {
        if let Some(follower) = self.followers.remove(&row) {
            self.due.insert(now_ms + follower.pause_ms, follower.row);
        }
        let Some(&number) = self.session_of.get(row) else { return };
        self.sessions[number].unanswered -= 1;
        if self.sessions[number].unanswered == 0 {
            self.go_on(number, now_ms);
        }
    }

    fn begin(&mut self, now_ms: f64) {
        let Some(session) = self.sessions.get_mut(self.begun) else { return };
        session.began_ms = now_ms;
        self.begun += 1;
        self.go_on(self.begun - 1, now_ms);
    }

    fn go_on(&mut self, number: usize, now_ms: f64) {
        let session = &mut self.sessions[number];
        let Some(Turn { pause_ms, rows }) = session.turns.pop_front() else {
            self.session_ms.push(now_ms - session.began_ms);
            return self.begin(now_ms);
        };
        session.unanswered = rows.len();
        for row in rows {
            self.due.insert(now_ms + pause_ms, row);
        }
    }
}

/// Where a row does not give its pause, that is the time since the `last` row, less what an idle engine would have taken
/// to serve `last`.
fn pause_between(last: &Row, row: &Row, engine: EngineModel) -> f64 {
    row.pause_ms.unwrap_or_else(|| {
        let reply_ms = engine.alone(last.input_tokens, last.input_tokens - 1, last.output_tokens).last_ms;
        (row.at_ms - last.at_ms - reply_ms).max(0.0)
    })
}
