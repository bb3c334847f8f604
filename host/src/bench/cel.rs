//! What a `cel` rule adds to the CPU time of a short request.

use serde_json::json;

use super::cost::{RUN, RUNS, Spent, saturate};
use super::load::Prompts;
use super::subject::Subject;
use super::table;
use super::workers::Workers;

pub async fn run(subject: &Subject, workers: &Workers) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let deny_list = |sought: &str, count: usize| {
        let path = folder.path().join(format!("{count}.json"));
        std::fs::write(&path, json!({"banned": Vec::from_iter((0..count).map(|id| format!("id-{id}")))}).to_string())?;
        anyhow::Ok(format!("--filter cel;when={sought} in data.banned;reject=no;data=@{}", path.display()))
    };
    let long_prompts = |tokens: usize| {
        let first = workers.addresses[0];
        format!("--filter cel;when=request.prompt_tokens > {tokens};keep=worker.labels.url != 'http://{first}'")
    };
    // Each is a flag, and then its settings.
    let rules = [
        ("None", String::new()),
        ("`match_label`, which passes", "--filter match_label;header=x-region;label=region".to_owned()),
        ("`when` is false", long_prompts(8000)),
        ("`when` is true, and `keep` removes a worker by its label", long_prompts(0)),
        ("A header among 5 ids", deny_list("request.headers.host", 5)?),
        ("A header among 50,000", deny_list("request.headers.host", 50_000)?),
        ("A member of the body among 50,000", deny_list("request.body.model", 50_000)?),
        ("A loop over the workers", "--filter cel;when=workers.all(w, w.in_flight >= 1000);model=other".to_owned()),
        ("A limit by a key", "--filter cel;key=request.body.model;requests_per_minute=1e9".to_owned()),
        ("`cost`, as the policy", "--policy cel;cost=worker.in_flight * 1000 - worker.cached_tokens".to_owned()),
    ];

    let mut routers = Vec::new();
    for (_, rule) in &rules {
        let mut parts = rule.split(';');
        let mut flags = Vec::from_iter(parts.next().unwrap_or_default().split_whitespace());
        let set = if rule.starts_with("--policy") { "--policy-set" } else { "--filter-set" };
        flags.extend(parts.flat_map(|setting| [set, setting]));
        routers.push((subject.start(workers, &flags).await?, Spent::default()));
    }
    let prompts = Prompts::new(1 << 10, None);
    for _ in 0..RUNS {
        for (router, total) in &mut routers {
            *total += saturate(router, &prompts, RUN).await?;
        }
    }

    table("CPU µs for a request of 1 KiB among 8 workers, with a `cel` rule", &["Rule", "CPU µs", "Added"]);
    let without = routers[0].1.per_request();
    for ((name, _), (_, total)) in rules.iter().zip(&routers) {
        println!("| {name} | {:.1} | {:.0}% |", total.per_request(), (total.per_request() / without - 1.0) * 100.0);
    }
    Ok(())
}
