//! When each row is sent: at its own time, or by agents that wait for each reply before they go on.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::engine::EngineModel;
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

#[derive(Default)]
pub struct Arrivals {
    /// The bits of a time, which sort as it does, and the row.
    due: BTreeSet<(u64, usize)>,
    /// By the row whose reply it waits for, a pause and a row.
    followers: HashMap<usize, (f64, usize)>,
    sessions: Vec<Session>,
    session_of: Vec<usize>,
    begun: usize,
    pub session_ms: Vec<f64>,
}

impl Arrivals {
    /// A row that follows a reply is sent after its pause, and any other at its own time.
    pub fn as_recorded(rows: &[Row]) -> Self {
        let (mut arrivals, mut last_turns) = (Self::default(), HashMap::new());
        for (at, row) in rows.iter().enumerate() {
            match row.session.and_then(|session| last_turns.insert(session, at)).filter(|_| row.follows_reply) {
                Some(before) => _ = arrivals.followers.insert(before, (row.pause_ms.unwrap_or(0.0), at)),
                None => _ = arrivals.due.insert((row.at_ms.to_bits(), at)),
            }
        }
        arrivals
    }

    /// Puts off what is due by up to its mean gap, and at most a second. Rows that are due together stay so.
    pub fn jitter(&mut self, seed: u64) {
        let most_ms =
            self.due.last().map_or(0.0, |&(bits, _)| f64::from_bits(bits) / self.due.len() as f64).min(1000.0);
        let later = |bits: u64| f64::from_bits(bits) + fastrand::Rng::with_seed(chain(seed, bits)).f64() * most_ms;
        self.due = self.due.iter().map(|&(bits, row)| (later(bits).to_bits(), row)).collect();
    }

    /// Each agent plays one session after another. A row without a session is one by itself. Where a row does not give its
    /// pause, that is the time since the one before, less what an idle engine would have taken for that.
    pub fn by_agents(rows: &[Row], agents: Agents, engine: EngineModel) -> Self {
        let (mut arrivals, mut numbers) = (Self::default(), HashMap::new());
        for (at, row) in rows.iter().enumerate() {
            let next = arrivals.sessions.len();
            let number = row.session.map_or(next, |session| *numbers.entry(session).or_insert(next));
            arrivals.sessions.extend((number == next).then(Session::default));
            arrivals.session_of.push(number);
            let turns = &mut arrivals.sessions[number].turns;
            let last = turns.back().map(|turn| &rows[turn.rows[0]]);
            let since = |last: &Row| {
                let (_, reply_ms) = engine.alone_ms(last.input_tokens, last.input_tokens - 1, last.output_tokens);
                (row.at_ms - last.at_ms - reply_ms).max(0.0)
            };
            match turns.back_mut().filter(|_| last.is_some_and(|it| it.at_ms == row.at_ms && it.blocks == row.blocks)) {
                Some(turn) => turn.rows.push(at),
                None => {
                    let pause_ms = last.map_or(0.0, |last| row.pause_ms.unwrap_or_else(|| since(last)));
                    turns.push_back(Turn {
                        pause_ms: pause_ms.min(agents.max_pause_ms.unwrap_or(f64::MAX)),
                        rows: vec![at],
                    });
                }
            }
        }
        (0..agents.count.min(arrivals.sessions.len())).for_each(|agent| arrivals.begin(agent as f64 * STAGGER_MS));
        arrivals
    }

    pub fn next_ms(&self) -> Option<f64> {
        self.due.first().map(|&(bits, _)| f64::from_bits(bits))
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.due.pop_first().map(|(_, row)| row)
    }

    /// The row has its whole reply, or was refused.
    pub fn answered(&mut self, row: usize, now_ms: f64) {
        self.due.extend(self.followers.remove(&row).map(|(pause_ms, next)| ((now_ms + pause_ms).to_bits(), next)));
        let Some(&number) = self.session_of.get(row) else { return };
        self.sessions[number].unanswered -= 1;
        if self.sessions[number].unanswered == 0 {
            self.go_on(number, now_ms);
        }
    }

    fn begin(&mut self, now_ms: f64) {
        let Some(session) = self.sessions.get_mut(self.begun) else { return };
        (session.began_ms, self.begun) = (now_ms, self.begun + 1);
        self.go_on(self.begun - 1, now_ms);
    }

    fn go_on(&mut self, number: usize, now_ms: f64) {
        let session = &mut self.sessions[number];
        let Some(Turn { pause_ms, rows }) = session.turns.pop_front() else {
            self.session_ms.push(now_ms - session.began_ms);
            return self.begin(now_ms);
        };
        session.unanswered = rows.len();
        self.due.extend(rows.into_iter().map(|row| ((now_ms + pause_ms).to_bits(), row)));
    }
}
