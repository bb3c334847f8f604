//! The SDK as a policy's author meets it: settings, helpers and the native stand-ins.

use pointsman_sdk::testing::{assert_shares, set_now_ms, take_log};
use pointsman_sdk::*;
use serde::Deserialize;

/// Holds requests while the last reply was slow. It has settings, state and an observer.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Patient {
    slow_ms: u32,
    zones: Vec<String>,
    #[serde(skip)]
    slow: bool,
}

impl Policy for Patient {
    fn check(&self) -> Result<(), String> {
        in_range("slow_ms", self.slow_ms, 0.0..=1000.0)
    }

    fn select(&mut self, _: &Request, workers: &Workers) -> Decision {
        if self.slow { Decision::Hold(now_ms()) } else { Decision::route(least(&workers.gauge("waiting", 5.0)), "go") }
    }

    fn finished(&mut self, outcome: &Outcome) {
        self.slow = outcome.total_ms() > f64::from(self.slow_ms);
        log(Level::Info, &outcome.end());
    }
}

export!(Patient, observer);

#[derive(Debug, Deserialize)]
struct Plain;

impl Policy for Plain {
    fn select(&mut self, _: &Request, _: &Workers) -> Decision {
        Decision::Skip
    }
}

fn keys(count: u32) -> impl Iterator<Item = u64> {
    (0..count).map(|number| hash(&number.to_le_bytes()))
}

fn home(key: u64, workers: &Workers) -> usize {
    let home = first_choice(key, &workers.ids(), &workers.weights());
    assert_eq!(home, highest(&rendezvous(key, workers.ids(), &workers.weights())));
    home
}

#[test]
fn a_policy_is_configured_asked_and_told_natively() {
    let mut policy: Patient = configure(r#"{"slow_ms": 100, "zones": ["a"]}"#).unwrap();
    assert_eq!(policy.zones, ["a"]);
    let workers = Workers::new(3).with_gauge("waiting", [Some(6.0), None, Some(7.0)]);
    assert_eq!(policy.select(&Request::default(), &workers), Decision::route(1, "go"));

    policy.finished(&Outcome::default().with_end("completed").with_total_ms(101));
    set_now_ms(7.0);
    assert_eq!(policy.select(&Request::default(), &workers), Decision::Hold(7.0));
    assert_eq!(take_log(), [(Level::Info, "completed".to_owned())]);
}

#[test]
fn a_refusal_names_the_key_and_what_is_valid() {
    let refusal = |settings| configure::<Patient>(settings).unwrap_err();
    assert_eq!(refusal(r#"{"slow": true}"#), "unknown setting `slow`; valid settings: slow_ms, zones");
    assert_eq!(refusal(r#"{"slow_ms": 1001}"#), "setting `slow_ms` must be from 0 to 1000, not 1001");
    assert_eq!(
        refusal(r#"{"zones": [], "slow_ms": "soon"}"#),
        r#"setting `slow_ms`: invalid type: string "soon", expected u32; valid settings: slow_ms, zones"#
    );
}

#[test]
fn settings_must_be_one_json_object() {
    for settings in ["", "[]", "7", "{", "{} {}"] {
        assert!(configure::<Patient>(settings).is_err(), "{settings}");
        assert!(configure::<Plain>(settings).is_err(), "{settings}");
    }
}

#[test]
fn a_policy_without_settings_refuses_any() {
    assert!(configure::<Plain>(" { }\n").is_ok());
    assert_eq!(configure::<Plain>(r#"{"a":1}"#).unwrap_err(), r#"this policy has no settings, but was given {"a":1}"#);
}

#[test]
fn ties_are_drawn_evenly_among_the_eligible() {
    let mut chosen = [0; 5];
    for _ in 0..10_000 {
        chosen[least_among(&[3.0, 1.0, 0.0, 1.0, 1.0], |index| index != 2 && index != 3)] += 1;
    }
    assert_shares(&chosen, &[0.0, 0.5, 0.0, 0.0, 0.5]);
}

#[test]
fn keys_spread_evenly_over_a_large_fleet() {
    let (workers, mut served) = (Workers::new(256), [0.0_f64; 256]);
    for key in keys(25_600) {
        served[home(key, &workers)] += 1.0;
    }
    // Chi-squared with 255 degrees of freedom exceeds 330 one time in a thousand.
    let chi_squared: f64 = served.iter().map(|served| (served - 100.0).powi(2) / 100.0).sum();
    assert!(chi_squared < 330.0, "{chi_squared}");
}

#[test]
fn a_new_worker_takes_its_share_of_keys_and_no_others_move() {
    for weight in [1.0, 4.0] {
        let (before, after) = (Workers::new(4), Workers::new(5).with_weights([1.0, 1.0, 1.0, 1.0, weight]));
        let mut stayed_and_moved = [0, 0];
        for key in keys(10_000) {
            let moved = home(key, &after) != home(key, &before);
            assert_eq!(moved, home(key, &after) == 4);
            stayed_and_moved[usize::from(moved)] += 1;
        }
        assert_shares(&stayed_and_moved, &[4.0 / (4.0 + weight), weight / (4.0 + weight)]);
    }
}

#[test]
fn the_order_of_the_list_does_not_matter() {
    let (forward, backward) = (Workers::new(8), Workers::numbered((0..8).rev()));
    assert!(keys(1000).all(|key| home(key, &forward) == 7 - home(key, &backward)));
}

#[test]
fn a_weight_of_zero_keeps_numbers_finite_and_is_not_drawn() {
    assert!(per_weight(vec![0.0, 5.0], &[0.0, 0.0]).iter().all(|load| load.is_finite()));
    assert!((0..100).all(|_| draw(&[0.0, 1.0, 0.0]) == 1));
}

#[test]
#[should_panic(expected = "`cost` has a NaN")]
fn an_annotation_that_would_be_a_fault_fails_the_test() {
    Workers::new(1).annotate("limit", &[f64::INFINITY]);
    Workers::new(1).annotate("cost", &[f64::NAN]);
}

#[test]
fn every_function_of_the_host_has_a_native_stand_in() {
    let (host, _) = include_str!("../wit/policy.wit").split_once("interface policy").unwrap();
    let stand_ins = concat!(
        include_str!("../src/testing.rs"),
        include_str!("../src/testing/request.rs"),
        include_str!("../src/testing/workers.rs")
    );
    let functions: Vec<_> = host.lines().filter_map(|line| line.trim().split_once(": func(")).collect();
    assert!(!functions.is_empty());
    for name in functions.iter().map(|(name, _)| name.replace('-', "_")) {
        // The SDK makes that call, with what `Filter::kind` says.
        if name == "declare" {
            continue;
        }
        let spellings = [format!("pub fn {name}("), format!("{name}, with_{name}")];
        let found = spellings.iter().any(|spelling| stand_ins.contains(spelling));
        assert!(found, "the SDK's `testing` lacks `{name}`");
    }
}
