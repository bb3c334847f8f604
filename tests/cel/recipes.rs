//! Each recipe of the manual, run as it is written there.

use std::collections::BTreeSet;
use std::process::Command;

use futures_util::future::join_all;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::commands::Ran;
use crate::support::{Config, Gateway, Reply, Stub, eventually};

const PAGE: &str = include_str!("../../docs/recipes.md");

/// The first three workers serve `big`.
const WORKERS: [(&str, &str); 5] =
    [("big", "zone = 'a'"), ("big", "ctx = 'long'"), ("big", "track = 'canary'"), ("small", ""), ("vision", "")];

struct Rig {
    gateway: Gateway,
    stubs: Vec<Stub>,
    config: Config,
    untried: BTreeSet<&'static str>,
}

impl Rig {
    async fn new() -> Self {
        let stubs = join_all(WORKERS.map(|(model, _)| Stub::start(model))).await;
        let worker =
            |(stub, (_, labels)): (&Stub, _)| format!("[[workers]]\nurl = '{}'\nlabels = {{ {labels} }}\n", stub.url());
        let config = Config::new(stubs.iter().zip(WORKERS).map(worker).collect::<String>());
        let gateway = Gateway::start(&["--config", &config.path()]).await;
        gateway.all_healthy().await;
        let untried = PAGE.lines().filter_map(|line| line.strip_prefix("## ")).collect();
        Self { gateway, stubs, config, untried }
    }

    /// In place of the last.
    async fn follow(&mut self, recipe: &str) {
        assert!(self.untried.remove(recipe));
        for scope in ["", "?model=big"] {
            self.gateway.manage(&format!("POST /admin/filter/rollback{scope}")).await;
        }
        self.add(recipe).await;
    }

    async fn add(&self, recipe: &str) {
        let script = PAGE.split(&format!("## {recipe}\n")).nth(1).unwrap().split("```").nth(1).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("pointsman() {{ \"$BINARY\" \"$@\"; }}{}", script.strip_prefix("sh").unwrap())]);
        shell.env("BINARY", env!("CARGO_BIN_EXE_pointsman")).env("POINTSMAN_ADMIN_URL", &self.gateway.admin_address);
        shell.current_dir(&self.config.0);
        Ran::of(shell).await.ok();
    }

    fn ask(&self, content: impl Into<Value>) -> RequestBuilder {
        self.gateway
            .chat(&json!({"model": "big", "user": "ann", "messages": [{"role": "user", "content": content.into()}]}))
    }

    async fn worker(&self, request: RequestBuilder) -> usize {
        let port = Reply::of(request).await.served_by();
        self.stubs.iter().position(|stub| stub.port == port).unwrap()
    }

    /// Those that serve 60 such requests.
    async fn workers(&self, request: impl Fn(usize) -> RequestBuilder) -> Vec<usize> {
        let mut used = BTreeSet::new();
        for number in 0..60 {
            used.insert(self.worker(request(number)).await);
        }
        Vec::from_iter(used)
    }
}

#[tokio::test]
async fn every_recipe_does_what_it_says() {
    let mut rig = Rig::new().await;

    rig.follow("Long prompts").await;
    assert_eq!(rig.workers(|number| rig.ask(format!("{number} words ").repeat(5000))).await, [1]);
    assert!(rig.workers(|number| rig.ask(format!("{number}"))).await.len() > 1);

    rig.follow("Images").await;
    let picture = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    assert_eq!(rig.worker(rig.ask(picture)).await, 4);
    assert!(rig.worker(rig.ask("text")).await < 3);

    rig.follow("A deny list").await;
    let refused = Reply::of(rig.ask("hi").header("x-customer", "trudy")).await;
    assert_eq!((refused.status, &refused.json()["error"]["message"]), (403, &json!("blocked")));
    rig.worker(rig.ask("hi").header("x-customer", "ann")).await;
    rig.worker(rig.ask("hi")).await;

    rig.follow("A limit for each user").await;
    rig.workers(|_| rig.ask("hi").header("x-tenant-id", "blue")).await;
    let refused = Reply::of(rig.ask("hi").header("x-tenant-id", "blue")).await;
    assert_eq!((refused.status, refused.header("x-ratelimit-remaining-requests")), (429, "0"));
    rig.worker(rig.ask("hi").header("x-tenant-id", "green")).await;
    let other_user = json!({"model": "big", "user": "bob", "messages": []});
    rig.worker(rig.gateway.chat(&other_user).header("x-tenant-id", "blue")).await;

    rig.follow("A cap on output").await;
    for (tenant, expected) in [("blue", 1024), ("research", 5000)] {
        let request = rig.gateway.chat(&json!({"model": "small", "messages": [], "max_completion_tokens": 5000}));
        rig.worker(request.header("x-tenant-id", tenant)).await;
        assert_eq!(rig.stubs[3].posts().pop().unwrap().json()["max_completion_tokens"], expected);
    }

    rig.follow("A preferred zone").await;
    assert_eq!(rig.workers(|number| rig.ask(format!("{number}"))).await, [0]);

    rig.follow("A canary").await;
    let mut on_canary = Vec::new();
    for session in 0..200 {
        let turn = async || rig.worker(rig.ask("hi").header("x-session-id", session)).await == 2;
        let is_on_canary = turn().await;
        assert_eq!(turn().await, is_on_canary);
        on_canary.extend(is_on_canary.then_some(session));
    }
    assert!((4..20).contains(&on_canary.len()), "{on_canary:?}");
    rig.gateway.manage(&format!("POST /remove_worker?url={}", rig.stubs[2].url())).await;
    assert!(rig.worker(rig.ask("hi").header("x-session-id", on_canary[0])).await < 2);

    rig.follow("Overflow to another model").await;
    for stub in &rig.stubs[..2] {
        stub.on_post(async |call| call.abandoned().await);
    }
    let posts = || rig.stubs[..2].iter().map(|stub| stub.posts().len()).sum::<usize>();
    let (before, mut running) = (posts(), tokio::task::JoinSet::new());
    while rig.gateway.series("pointsman_worker_in_flight").await.iter().filter(|(_, load)| *load >= 8.0).count() < 2 {
        running.spawn(rig.ask(format!("{}", running.len())).send());
        eventually("it runs on the big model", async || posts() == before + running.len()).await;
    }
    assert_eq!(rig.worker(rig.ask("one more")).await, 3);

    assert_eq!(rig.untried, [].into());
}

#[tokio::test]
async fn together_and_in_the_other_order_the_recipes_leave_every_request_a_worker() {
    let rig = Rig::new().await;
    for recipe in PAGE.lines().rev().filter_map(|line| line.strip_prefix("## ")) {
        rig.add(recipe).await;
    }
    let long = |number: usize| {
        rig.ask("long words ".repeat(4000)).header("x-session-id", number).header("x-tenant-id", number)
    };
    assert_eq!(rig.workers(long).await, [1]);
    let picture = json!([{"type": "text", "text": "long words ".repeat(4000)}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    assert_eq!(rig.worker(rig.ask(picture)).await, 4);
}
