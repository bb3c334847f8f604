//! Reads JSON that arrives in arbitrary pieces, in constant memory, and reports values with their place and key.
//!
//! It does not validate: a broken reply yields fewer facts.

use super::facts::{Facts, Place};
use crate::prompt::simd;

/// Deeper than any place of interest; what lies below is skipped.
const MAX_DEPTH: usize = 8;

/// A key, number or short string. One that is too long keeps its start, which is longer than any known word.
#[derive(Clone, Copy, Default)]
pub struct Word {
    bytes: [u8; 31],
    length: u8,
}

impl Word {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        let free = &mut self.bytes[usize::from(self.length)..];
        let taken = free.len().min(bytes.len());
        free[..taken].copy_from_slice(&bytes[..taken]);
        self.length += taken as u8;
    }

    fn clear(&mut self) {
        self.length = 0;
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Between,
    InString,
    AfterBackslash,
    /// In a number, `true`, `false` or `null`.
    InBare,
}

#[derive(Clone, Copy, Default)]
struct Level {
    place: Place,
    is_object: bool,
}

#[derive(Default)]
pub struct Scanner {
    state: State,
    levels: [Level; MAX_DEPTH],
    depth: usize,
    /// How many containers of no interest are open inside the last level.
    skipped: usize,
    expects_key: bool,
    /// The key of the value being read; empty in an array.
    key: Word,
    value: Word,
}

impl Scanner {
    pub fn feed(&mut self, mut bytes: &[u8], facts: &mut Facts) {
        while !bytes.is_empty() {
            let read = match self.state {
                State::InString => self.string(bytes, facts),
                State::AfterBackslash => {
                    self.state = State::InString;
                    1
                }
                State::InBare => self.bare(bytes, facts),
                State::Between if self.skipped > 0 => self.skip(bytes),
                State::Between => self.punctuation(bytes[0], facts),
            };
            bytes = &bytes[read..];
        }
    }

    fn string(&mut self, bytes: &[u8], facts: &mut Facts) -> usize {
        let stop = simd::find_any(bytes, *b"\"\\");
        let closes = stop.is_some_and(|stop| bytes[stop] == b'"');
        let read = stop.map_or(bytes.len(), |stop| stop + 1);
        if stop.is_some() {
            self.state = if closes { State::Between } else { State::AfterBackslash };
        }
        if self.skipped == 0 {
            // A backslash stays in the word: that makes it neither empty nor a known one.
            let word = if self.expects_key { &mut self.key } else { &mut self.value };
            word.extend(&bytes[..read - usize::from(closes)]);
            if closes && !self.expects_key {
                facts.string(self.level().place, self.key.bytes(), self.value.bytes());
            }
        }
        read
    }

    fn bare(&mut self, bytes: &[u8], facts: &mut Facts) -> usize {
        let read = bytes.iter().take_while(|&&byte| is_bare(byte)).count();
        self.value.extend(&bytes[..read]);
        if read < bytes.len() {
            self.state = State::Between;
            facts.bare(self.level().place, self.key.bytes(), self.value.bytes());
        }
        read
    }

    fn skip(&mut self, bytes: &[u8]) -> usize {
        let Some(stop) = simd::find_any(bytes, *b"\"[]{}") else { return bytes.len() };
        match bytes[stop] {
            b'"' => self.state = State::InString,
            b'[' | b'{' => self.skipped += 1,
            _ => self.skipped -= 1,
        }
        stop + 1
    }

    fn punctuation(&mut self, byte: u8, facts: &mut Facts) -> usize {
        match byte {
            b'"' => {
                self.value.clear();
                self.state = State::InString;
            }
            b':' => self.expects_key = false,
            b',' => self.next_entry(),
            b'[' | b'{' => self.open(byte == b'{', facts),
            b']' | b'}' => self.close(facts),
            _ if is_bare(byte) => {
                self.value.clear();
                self.state = State::InBare;
                return 0;
            }
            _ => {}
        }
        1
    }

    fn open(&mut self, is_object: bool, facts: &mut Facts) {
        // The elements of an array are in the array's place.
        let outer = self.level();
        let place = if outer.is_object { facts.enter(outer.place, self.key.bytes()) } else { Some(outer.place) };
        match (place, self.levels.get_mut(self.depth)) {
            (Some(place), Some(level)) => {
                *level = Level { place, is_object };
                self.depth += 1;
                self.next_entry();
            }
            _ => self.skipped = 1,
        }
    }

    fn close(&mut self, facts: &mut Facts) {
        let closed = self.level();
        self.depth = self.depth.saturating_sub(1);
        if closed.is_object && closed.place == Place::Top {
            facts.close_top(self.depth > 0);
        }
    }

    fn next_entry(&mut self) {
        self.expects_key = self.level().is_object;
        self.key.clear();
    }

    fn level(&self) -> Level {
        self.levels[..self.depth].last().copied().unwrap_or_default()
    }
}

fn is_bare(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}
