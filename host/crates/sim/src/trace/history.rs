//! Works out when each worker of a recording was in service, from its snapshots of the fleet and the requests.

use std::collections::BTreeMap;
use std::ops::Range;

use indexmap::IndexMap;
use pointsman_core::fleet::Pool;

use super::recorded::{Fleet, Worker};
use super::row::Row;

/// A worker that is missed for less than this was only unknown to a gateway that had just started.
const LEAST_ABSENCE_MS: f64 = 2000.0;

/// A place in the fleet. A worker that replaces another, as a restarted pod does, takes its seat.
pub struct Seat {
    /// The worker that had the seat longest.
    pub worker: Worker,
    /// When the seat was empty, in order.
    pub absences: Vec<Range<f64>>,
}

pub struct History {
    /// The default policy's name in the last snapshot.
    pub policy: String,
    /// Every worker that any snapshot lists, each with the last that was known of it.
    pub workers: Vec<Worker>,
    /// As many as there were workers at one time. The seats that were filled longest come first.
    pub seats: Vec<Seat>,
}

#[derive(Default)]
pub struct Snapshots {
    times: Vec<f64>,
    policy: String,
    /// By URL, in the order of the fleet.
    workers: IndexMap<String, Seen>,
}

struct Seen {
    worker: Worker,
    /// The times of the snapshots that have the worker in service.
    sightings: Vec<f64>,
}

struct Stay<'a> {
    worker: &'a Worker,
    time: Range<f64>,
}

impl Snapshots {
    /// A gateway that has learned nothing yet does not undo what was known before.
    pub fn add(&mut self, at_ms: f64, fleet: Fleet) {
        self.times.push(at_ms);
        self.policy = fleet.policy;
        for worker in fleet.workers {
            let unseen = || Seen { worker: worker.clone(), sightings: Vec::new() };
            let Seen { worker: known, sightings } = self.workers.entry(worker.url.clone()).or_insert_with(unseen);
            if !worker.out_of_service {
                sightings.push(at_ms);
            }
            *known = Worker {
                models: if worker.models.is_empty() { std::mem::take(&mut known.models) } else { worker.models },
                prefill_rate: worker.prefill_rate.or(known.prefill_rate),
                cache_tokens: worker.cache_tokens.or(known.cache_tokens),
                kv_capacity: worker.kv_capacity.or(known.kv_capacity),
                ..worker
            };
        }
    }

    /// The history's times count from the start of `span`, and end with it. None if there was no snapshot.
    pub fn into_history(mut self, rows: &[Row], span: Range<f64>) -> Option<History> {
        if self.times.is_empty() {
            return None;
        }
        self.times.sort_by(f64::total_cmp);

        let mut requests = BTreeMap::<&str, Vec<Range<f64>>>::new();
        for (row, measured) in rows.iter().filter_map(|row| Some((row, row.details().measured.as_ref()?))) {
            requests
                .entry(&measured.worker)
                .or_default()
                .push(row.at_ms + measured.held_ms..row.at_ms + measured.total_ms);
        }
        for url in requests.keys() {
            self.workers
                .entry((*url).to_owned())
                .or_insert_with(|| Seen { worker: unlisted(url), sightings: Vec::new() });
        }

        let mut stays = Vec::new();
        for (url, Seen { worker, sightings }) in &self.workers {
            let mut evidence = requests.remove(&**url).unwrap_or_default();
            evidence.extend(sightings.iter().map(|&at_ms| at_ms..at_ms));
            for time in self.times_in_service(evidence) {
                if time.start <= span.end && time.end >= span.start {
                    let time = time.start.max(span.start) - span.start..time.end.min(span.end) - span.start;
                    stays.push(Stay { worker, time });
                }
            }
        }
        let seats = seats(stays, span.end - span.start);
        Some(History {
            policy: self.policy,
            workers: self.workers.into_values().map(|seen| seen.worker).collect(),
            seats,
        })
    }

    /// A worker was away between two signs of it if a snapshot of that time lacks it.
    fn times_in_service(&self, mut evidence: Vec<Range<f64>>) -> Vec<Range<f64>> {
        let was_away = |from: f64, to: f64| {
            let next_snapshot = self.times.get(self.times.partition_point(|&time| time <= from));
            to - from >= LEAST_ABSENCE_MS && next_snapshot.is_some_and(|&time| time < to)
        };
        evidence.sort_by(|a, b| a.start.total_cmp(&b.start));
        let mut times = Vec::<Range<f64>>::new();
        for sign in evidence {
            match times.last_mut() {
                Some(last) if !was_away(last.end, sign.start) => last.end = last.end.max(sign.end),
                None if !was_away(f64::NEG_INFINITY, sign.start) => times.push(f64::NEG_INFINITY..sign.end),
                _ => times.push(sign),
            }
        }
        if let Some(last) = times.last_mut().filter(|last| !was_away(last.end, f64::INFINITY)) {
            last.end = f64::INFINITY;
        }
        times
    }
}

/// A worker that came and went between two snapshots.
fn unlisted(url: &str) -> Worker {
    Worker {
        url: url.to_owned(),
        pool: Pool::Regular,
        weight: 1.0,
        labels: BTreeMap::new(),
        models: Vec::new(),
        prefill_rate: None,
        cache_tokens: None,
        kv_capacity: None,
        out_of_service: false,
    }
}

fn seats(mut stays: Vec<Stay<'_>>, end_ms: f64) -> Vec<Seat> {
    stays.sort_by(|a, b| a.time.start.total_cmp(&b.time.start));
    let mut seats = Vec::<Vec<Stay>>::new();
    for stay in stays {
        let last_of =
            |seat: &usize| seats[*seat].last().filter(|last| last.time.end < stay.time.start).map(|last| last.worker);
        let is_own = |seat: &usize| last_of(seat).is_some_and(|last| last.url == stay.worker.url);
        let serves_alike = |last: &Worker| {
            last.models == stay.worker.models || last.models.is_empty() || stay.worker.models.is_empty()
        };
        let is_free = |seat: &usize| last_of(seat).is_some_and(serves_alike);
        match (0..seats.len()).find(is_own).or_else(|| (0..seats.len()).find(is_free)) {
            Some(seat) => seats[seat].push(stay),
            None => seats.push(vec![stay]),
        }
    }

    let length = |stay: &Stay| stay.time.end - stay.time.start;
    let filled = |seat: &[Stay]| seat.iter().map(length).sum::<f64>();
    seats.sort_by(|a, b| filled(b).total_cmp(&filled(a)));
    let mut taken_urls = std::collections::BTreeSet::new();
    let describe = |stays: &Vec<Stay>| {
        let mut worker = stays.iter().max_by(|a, b| length(a).total_cmp(&length(b)))?.worker.clone();
        // A worker that came back to find its seat taken has had two.
        while !taken_urls.insert(worker.url.clone()) {
            worker.url = format!("http://replacement-{}.invalid", taken_urls.len());
        }
        let emptied = [0.0].into_iter().chain(stays.iter().map(|stay| stay.time.end));
        let refilled = stays.iter().map(|stay| stay.time.start).chain([f64::INFINITY]);
        let absences =
            emptied.zip(refilled).filter(|(from, to)| from < to && *from < end_ms).map(|(from, to)| from..to);
        Some(Seat { worker, absences: absences.collect() })
    };
    seats.iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A snapshot every 10 s, with a letter for each worker. One in upper case is out of service.
    fn seats_of(snapshots: &[&str]) -> Vec<(String, Vec<Range<f64>>)> {
        let mut all = Snapshots::default();
        for (at, letters) in snapshots.iter().enumerate() {
            let worker = |letter: char| Worker {
                out_of_service: letter.is_uppercase(),
                ..unlisted(&letter.to_lowercase().to_string())
            };
            all.add(at as f64 * 1e4, Fleet { policy: String::new(), workers: letters.chars().map(worker).collect() });
        }
        let history = all.into_history(&[], 0.0..(snapshots.len() - 1) as f64 * 1e4).unwrap();
        history.seats.into_iter().map(|seat| (seat.worker.url, seat.absences)).collect()
    }

    #[test]
    fn a_worker_that_is_missing_at_the_end_or_is_replaced_keeps_its_seat() {
        let seat = |url: &str, absence: Option<Range<f64>>| (url.to_owned(), Vec::from_iter(absence));
        assert_eq!(seats_of(&["ab", "ab", "a"]), [seat("a", None), seat("b", Some(1e4..f64::INFINITY))]);
        assert_eq!(seats_of(&["ab", "ab", "ab", "a", "ac"]), [seat("a", None), seat("b", Some(2e4..4e4))]);
        assert_eq!(seats_of(&["abC", "aBC", "abC"]), [seat("a", None), seat("b", Some(0.0..2e4))]);
    }

    #[test]
    fn each_snapshot_has_as_many_seats_filled_as_it_has_workers() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut draw = |_| "abcde".chars().filter(|_| rng.bool()).collect::<String>();
            let snapshots: Vec<_> = (0..8).map(&mut draw).collect();
            let seats = seats_of(&Vec::from_iter(snapshots.iter().map(String::as_str)));
            assert_eq!(seats.len(), snapshots.iter().map(String::len).max().unwrap(), "{snapshots:?}");
            for (at, letters) in snapshots.iter().enumerate().take(7).skip(1) {
                let is_empty = |absence: &Range<f64>| absence.start < at as f64 * 1e4 && at as f64 * 1e4 < absence.end;
                assert_eq!(seats.iter().filter(|(_, absences)| !absences.iter().any(is_empty)).count(), letters.len());
            }
        }
    }
}
