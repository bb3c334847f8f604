//! The policies and filters that the simulation pushes and configures. Each is known by a number.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::policy::{Deployment, Kind, Origin, Program, Scope};
use pointsman_wasm::Runtime;
use serde_json::{Value, json};

use crate::control::Place;

const FAULTY: &str = r#"(module
    (memory (export "memory") 1)
    (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
    (func (export "pointsman:routing/policy@1.0.0#configure") (param i32 i32) (result i32) i32.const 0)
    (func (export "pointsman:routing/policy@1.0.0#select") (param i32 i32) (result i32) unreachable))"#;

pub struct Guests {
    pub runtime: Arc<Runtime>,
    builtins: BTreeMap<&'static str, Arc<dyn Program>>,
    pub faulty: Arc<dyn Program>,
}

impl Guests {
    pub fn load(runtime: Runtime) -> Self {
        let names = ["prefix_hash", "match_label", "fair_share", "admit_sessions"];
        let builtins = names.map(|name| (name, runtime.builtin(Kind::Policy, name).unwrap())).into();
        let faulty = runtime.load(Kind::Policy, &wat::parse_str(FAULTY).unwrap()).unwrap();
        Self { runtime: Arc::new(runtime), builtins, faulty }
    }

    pub fn builtin(&self, name: &str, settings: Value) -> Arc<Deployment> {
        Deployment::new(
            name,
            Origin::Builtin,
            self.builtins[name].clone(),
            settings.as_object().unwrap().clone().into(),
        )
    }

    pub fn filter(&self, name: &str, number: u32) -> Arc<Deployment> {
        self.builtin("match_label", json!({"header": header(number), "label": "region"})).renamed(name)
    }

    /// Its name is its number.
    pub fn policy(&self, number: u32) -> Arc<Deployment> {
        self.builtin("prefix_hash", json!({"prefix_token_count": number})).renamed(&number.to_string())
    }
}

/// The flags and the config file.
#[derive(Clone, PartialEq)]
pub struct Config {
    pub policy: u32,
    /// None has a name, so a second in one scope is `match_label_2`.
    pub filters: Vec<(u32, Scope)>,
}

impl Config {
    fn listed(&self) -> Vec<Listed> {
        let listed = |(at, (number, scope)): (usize, &(u32, Scope))| {
            let name = match self.filters[..at].iter().filter(|(_, earlier)| earlier == scope).count() {
                0 => "match_label".to_owned(),
                earlier => format!("match_label_{}", earlier + 1),
            };
            Listed { scope: scope.clone(), name, number: *number }
        };
        self.filters.iter().enumerate().map(listed).collect()
    }

    pub fn rules(&self, guests: &Guests) -> Vec<(Place, Arc<Deployment>)> {
        let mut rules = vec![(Scope::Default, Kind::Policy, guests.policy(self.policy))];
        for Listed { scope, name, number } in self.listed() {
            rules.push((scope, Kind::Filter, guests.filter(&name, number)));
        }
        rules.push((Scope::Default, Kind::Filter, guests.builtin("fair_share", json!({"max_in_flight": 4}))));
        rules.into_iter().map(|(scope, kind, rule)| (Place::new(scope, kind, &rule.name), rule)).collect()
    }
}

/// A filter that is live, as `filter list` shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub scope: Scope,
    pub name: String,
    pub number: u32,
}

pub fn header(filter: u32) -> String {
    format!("x-filter-{filter}")
}
