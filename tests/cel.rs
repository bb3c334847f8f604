//! The built-in `cel`, in a gateway and in the offline tools. Its own crate tests the expressions.

mod recipes;

use serde_json::{Value, json};

use crate::commands::pointsman;
use crate::support::{Gateway, MODEL, Reply, chat, fleet};

/// The arguments that give those settings.
fn setting<'a>(command: &[&'a str], settings: &[&'a str]) -> Vec<&'a str> {
    command.iter().copied().chain(settings.iter().flat_map(|setting| ["--set", setting])).collect()
}

async fn push(gateway: &Gateway, name: &str, settings: &[&str]) {
    gateway.typed(&setting(&["filter", "push", "cel", "--name", name], settings)).await.ok();
}

async fn status(gateway: &Gateway, body: &Value) -> u16 {
    Reply::of(gateway.chat(body)).await.status
}

#[tokio::test]
async fn it_is_a_filter_and_a_policy_and_explain_and_replay_show_what_acted() {
    let (gateway, stubs) = fleet(3, &[]).await;
    let (keep, cost) =
        (format!("keep=worker.labels.url != '{}'", stubs[0].url()), "worker.labels.url.endsWith(data.port) ? 0 : 1.5");
    push(&gateway, "idle", &["when=false", "reject=never"]).await;
    push(&gateway, "some", &["when=request.prompt_tokens > 0.5", &keep, r#"set={"/seed": "6 * 7"}"#]).await;
    let data = format!(r#"data={{"port": ":{}"}}"#, stubs[2].port);
    gateway.typed(&setting(&["policy", "push", "cel"], &[&format!("cost={cost}"), &data])).await.ok();

    assert_eq!(Reply::of(gateway.chat(&chat("hello")).header("x-request-id", "it")).await.served_by(), stubs[2].port);
    assert_eq!(stubs[2].posts()[0].json()["seed"].to_string(), "42");
    let folder = tempfile::tempdir().unwrap();
    let case = folder.path().join("case.json").display().to_string();
    let ran = gateway.typed(&["explain", "it", "--save", &case]).await;
    let acted =
        format!("removed {}\n    when: request.prompt_tokens > 0.5\n    keep: worker.labels.url !=", stubs[0].url());
    for part in
        [&format!("\n    cost: {cost}\n"), "Filter idle: passed\nFilter some: narrowed", &acted, "Read: label url\n"]
    {
        assert!(ran.ok().contains(part), "{part} in {}", ran.stdout);
    }
    assert!(pointsman(&["policy", "replay", &case, "cel"]).await.ok().contains("the same worker"));
    let replayed = pointsman(&["policy", "replay", &case, "cel", "--name", "some"]).await;
    assert!(replayed.ok().contains(&format!("some removes {}", stubs[0].url())), "{replayed:?}");
}

#[tokio::test]
async fn a_mistake_is_refused_at_the_push_and_another_error_refuses_only_its_request() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    push(&gateway, "hot", &["when=request.body.temperature > 1", "reject=too hot", "status=400"]).await;
    for (mistake, cause) in [
        (
            "when=request.promt_tokens > 1",
            "column 9: the request has no `promt_tokens`; the nearest is `prompt_tokens`",
        ),
        ("key=request.headers['x-api-key']", "its name marks a credential"),
        (r#"set={"/model": "'big'"}"#, "\"/model\" cannot be edited"),
        (&format!("when={}1{} > 0", "(".repeat(1500), ")".repeat(1500)), "refused its settings: `when`"),
    ] {
        let command = setting(&["filter", "push", "cel", "--name", "hot"], &[mistake, "keep=true"]);
        gateway.typed(&command).await.fails_with(cause);
    }
    for (temperature, expected) in [(json!(2), 400), (json!("S3CRET"), 503), (json!(0.5), 200), (json!(null), 200)] {
        assert_eq!(status(&gateway, &json!({"messages": [], "temperature": temperature})).await, expected);
    }
    for _ in 0..10 {
        assert_eq!(status(&gateway, &json!({"messages": [], "temperature": "S3CRET"})).await, 503);
    }
    assert_eq!((gateway.get("/readiness").await.status, status(&gateway, &chat("hi")).await), (200, 200));
    let listed = gateway.typed(&["filter", "list"]).await;
    assert!(listed.ok().contains("`when`: found no matching overload"), "{listed:?}");
    assert!(!listed.stdout.contains("S3CRET") && !gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn a_long_member_of_the_body_does_not_pass_for_an_absent_one() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    push(&gateway, "system", &["when=request.body.messages.exists(m, m.role == 'system')", "reject=no"]).await;
    let with_role = |role| json!({"messages": [{"role": role, "content": "é".repeat(100_000)}]});
    assert_eq!([status(&gateway, &with_role("system")).await, status(&gateway, &with_role("user")).await], [403, 200]);
}

#[tokio::test]
async fn each_filter_has_counts_of_its_own_which_outlast_new_settings() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let limit = |only: &str, most| [format!("when=request.body.user == '{only}'"), format!("tokens_per_day={most}")];
    let served = async |user: &str| {
        let mut count = 0;
        while status(&gateway, &json!({"prompt": [1, 2, 3, 4, 5], "user": user})).await == 200 {
            count += 1;
            assert!(count < 9);
        }
        count
    };
    push(&gateway, "limit", &limit("ann", 10).each_ref().map(String::as_str)).await;
    let for_model = limit("bob", 10);
    let command = ["filter", "push", "cel", "--name", "limit", "--model", MODEL];
    gateway.typed(&setting(&command, &for_model.each_ref().map(String::as_str))).await.ok();
    let first = served("ann").await;
    assert!(first > 0);
    assert_eq!(served("bob").await, first);
    push(&gateway, "limit", &limit("ann", 9).each_ref().map(String::as_str)).await;
    assert_eq!(served("ann").await, 0);
}

#[tokio::test]
async fn the_client_is_told_of_the_tightest_limit() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    push(&gateway, "first", &["requests_per_minute=5", "tokens_per_minute=9000"]).await;
    push(&gateway, "second", &["requests_per_minute=900", "tokens_per_minute=800"]).await;
    let reply = Reply::of(gateway.chat(&chat("hi"))).await;
    let told = ["limit-requests", "remaining-requests", "limit-tokens"]
        .map(|name| reply.header(&format!("x-ratelimit-{name}")));
    assert_eq!(told, ["5", "4", "800"]);
}

#[tokio::test]
async fn a_label_that_no_worker_has_and_a_header_that_is_removed_get_warnings() {
    let (gateway, _stubs) = fleet(1, &["--client-api-key", "key"]).await;
    push(&gateway, "peer", &["when=request.headers['x-smg-tenant-id'] == 'a'", "reject=no"]).await;
    push(&gateway, "typo", &["when=request.headers['x-tenant-id'] != 'a'", "keep=worker.labels.zoen == 'a'"]).await;
    assert_eq!(Reply::of(gateway.chat(&chat("hi")).bearer_auth("key")).await.status, 503);
    let listed = gateway.typed(&["filter", "list"]).await;
    for warning in ["no worker has the label zoen", "x-tenant-id is removed", "x-smg-tenant-id is removed"] {
        assert!(listed.ok().contains(warning), "{listed:?}");
    }
}

#[tokio::test]
async fn it_is_checked_as_either_kind_and_tune_varies_its_data() {
    for (settings, finding) in [("cost=worker.in_flight", "least_cost"), ("reject=no", "with status 403")] {
        let checked = pointsman(&["policy", "check", "cel", "--max-secs=0.2", "--set", settings]).await;
        assert!(checked.ok().contains(finding), "{checked:?}");
    }
    let tune = async |vary: &str| {
        let policy = "--policy=cel;--policy-set=cost=worker.in_flight * data.load.weight;--policy-set=data={\"load\": {\"weight\": -1}}";
        let flags = format!("tune;{policy};--requests=60;--workers=3;--trials=6;--json;--vary={vary}");
        pointsman(&flags.split(';').collect::<Vec<_>>()).await
    };
    let tuned = tune("data.load.weight=-1,1").await.json();
    assert_eq!(tuned["settings"], json!({"data.load.weight": 1}));
    assert!(tuned["flags"].as_str().unwrap().contains(r#"data={"load":{"weight":1}}"#), "{tuned}");
    tune("data.load.wieght=1..9").await.fails_with("no data.load.wieght");
}
