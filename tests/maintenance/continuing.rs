//! A stream goes on when its worker dies. The protocol crate tests each engine's events; these test the way there.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::{QUICK_PROBES, Reading, event, with};
use crate::acting::FILTER_PATH;
use crate::support::{Call, Config, Gateway, Reply, Stub, chat, eventually, fleet, streamed_chat, written_lines};

const PROMPT_TOKENS: usize = 7;
const BEFORE_DEATH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    Reset,
    HalfAnEvent,
    ErrorEvent,
    /// As vLLM at SIGTERM.
    Abort,
    Hang,
    /// As vLLM with a stop string, which has counted two tokens whose text it holds back.
    HoldingBack,
}

fn words(count: usize) -> String {
    (0..count).map(|number| format!(" w{number}")).collect()
}

/// Counts on from the words that it is given, as vLLM streams. Of all the stubs' requests, the first `deaths` die.
fn count_words(stubs: &[Stub], death: Death, deaths: usize) {
    let requests = Arc::new(AtomicUsize::new(0));
    for stub in stubs {
        let requests = requests.clone();
        stub.on_post(move |call| answer(call, Some(death).filter(|_| requests.fetch_add(1, SeqCst) < deaths)));
    }
}

async fn answer(mut call: Call, death: Option<Death>) -> Call {
    let (body, id) = (call.seen.json(), format!("chatcmpl-{}", fastrand::u32(..)));
    let given = body["messages"][1]["content"].as_str().unwrap_or_default().matches('w').count();
    let (limit, options) = (body["max_tokens"].as_u64().unwrap() as usize, &body["stream_options"]);
    let usage = |made| json!({"prompt_tokens": PROMPT_TOKENS + given, "completion_tokens": made, "total_tokens": PROMPT_TOKENS + given + made});
    let chunk = |delta: Value, reason: Option<&str>, made: usize| {
        let chunk = json!({"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]});
        event(&if options["continuous_usage_stats"] == true {
            with(chunk, json!({"usage": usage(made)}))
        } else {
            chunk
        })
    };
    call.start_stream().await;
    call.chunk(&chunk(json!({"role": "assistant", "content": ""}), None, 0)).await;
    for made in 1..=limit {
        match death.filter(|_| made > BEFORE_DEATH) {
            None => {}
            Some(Death::Reset) => return call.close(),
            Some(Death::HoldingBack) => {
                call.chunk(&chunk(json!({"content": format!(" w{}", made - 1)}), None, made + 2)).await;
                return call.close();
            }
            Some(Death::Hang) => return call.abandoned().await,
            Some(Death::HalfAnEvent) => {
                call.chunk(&chunk(json!({"content": " lost"}), None, made)[..70]).await;
                return call.close();
            }
            Some(Death::ErrorEvent) => {
                call.chunk(&event(&json!({"error": {"message": "the engine is dead", "code": 500}}))).await;
                return call.end_stream().await;
            }
            Some(Death::Abort) => {
                call.chunk(&chunk(json!({"content": ""}), Some("abort"), made - 1)).await;
                return call.end_stream().await;
            }
        }
        let delta = json!({"content": format!(" w{}", given + made - 1)});
        call.chunk(&chunk(delta, (made == limit).then_some("length"), made)).await;
    }
    if options["include_usage"] == true {
        call.chunk(&event(&json!({"id": id, "choices": [], "usage": usage(limit)}))).await;
    }
    call.end_stream().await
}

fn ten_words(fields: Value) -> Value {
    with(with(streamed_chat("Count."), json!({"max_tokens": 10})), fields)
}

async fn read(gateway: &Gateway, fields: Value) -> (Reading, bool) {
    let mut reading = Reading::of(gateway.chat(&ten_words(fields))).await;
    let is_whole = reading.finish().await;
    (reading, is_whole)
}

fn posts(stubs: &[Stub]) -> usize {
    stubs.iter().map(|stub| stub.posts().len()).sum()
}

#[tokio::test]
async fn the_client_sees_one_stream_with_one_id_its_own_limit_and_true_usage() {
    let folder = Config::new("");
    let log = folder.beside("access.log");
    let (gateway, stubs) = fleet(3, &["--access-log", log.to_str().unwrap(), "--disable-circuit-breaker"]).await;
    for death in [Death::Reset, Death::HalfAnEvent, Death::ErrorEvent] {
        count_words(&stubs, death, 2);
        let (reading, is_whole) = read(&gateway, json!({"stream_options": {"include_usage": true}})).await;
        assert_eq!((reading.output(), is_whole), (words(10), true), "{death:?}");
        let events = reading.events();
        let (last, others) = events.split_last().unwrap();
        assert!(
            others.iter().all(|event| event["id"] == last["id"] && event.get("usage").is_none()),
            "{}",
            reading.text
        );
        assert_eq!(last["usage"], json!({"prompt_tokens": 7, "completion_tokens": 10, "total_tokens": 17}));
        assert_eq!([reading.text.matches("role").count(), reading.text.matches("[DONE]").count()], [1, 1]);
    }
    for line in written_lines(&log, 3).await {
        let figures = ["status", "prompt_tokens", "output_tokens", "continuations"].map(|key| line[key].clone());
        assert_eq!(figures, [200, 7, 10, 2]);
    }
    assert_eq!(gateway.metric("pointsman_continued_streams_total").await, 6.0);
    assert_eq!(gateway.metric("pointsman_time_to_first_token_seconds_count").await, 3.0);
    gateway.idle().await;
}

#[tokio::test]
async fn tokens_that_a_stop_string_has_held_back_are_asked_for_again_of_the_only_other_worker() {
    let (gateway, stubs) = fleet(2, &[]).await;
    count_words(&stubs, Death::HoldingBack, 1);
    let (reading, is_whole) =
        read(&gateway, json!({"stop": "</answer>", "stream_options": {"include_usage": true}})).await;
    assert_eq!((reading.output(), is_whole, posts(&stubs)), (words(10), true, 3));
    assert_eq!(reading.events().pop().unwrap()["usage"]["completion_tokens"], 10);
    assert_eq!(gateway.metric("pointsman_continued_streams_total").await, 1.0);
}

#[tokio::test]
async fn a_limit_on_tokens_does_not_take_the_output_so_far_for_a_new_prompt() {
    let config = Config::new("[[tenants]]\nname = 'red'\napi_key = 'R'\ntokens_per_minute = 6\n");
    let stubs = futures_util::future::join_all(["stub-model"; 2].map(Stub::start)).await;
    let gateway = config.serve(&stubs, &[]).await;
    count_words(&stubs, Death::Reset, 1);
    let mut reading = Reading::of(gateway.chat(&ten_words(json!({}))).bearer_auth("R")).await;
    assert_eq!((reading.finish().await, reading.output()), (true, words(10)), "{}", reading.text);
}

#[tokio::test]
async fn the_rest_passes_the_filters_and_pays_once() {
    let config = Config::new("[[tenants]]\nname = 'red'\napi_key = 'R'\nrequests_per_minute = 1\nmax_in_flight = 1\n");
    let (stubs, script) = ([(); 3].map(|()| Stub::start("stub-model")), "select=set-field /max_tokens 8");
    let stubs = futures_util::future::join_all(stubs).await;
    let by_zone = ["--filter", "match_label", "--filter-set", "header=x-zone", "--filter-set", "label=zone"];
    let gateway = config.serve(&stubs, &by_zone).await;
    gateway.typed(&["filter", "push", FILTER_PATH, "--set", script]).await.ok();
    for stub in &stubs[1..] {
        gateway.patch(stub, json!({"labels": {"zone": "eu"}})).await;
    }
    count_words(&stubs, Death::Reset, 1);
    let mut reading = Reading::of(gateway.chat(&ten_words(json!({}))).bearer_auth("R").header("x-zone", "eu")).await;
    assert_eq!((reading.finish().await, reading.output()), (true, words(8)));
    assert_eq!(stubs.iter().map(|stub| stub.posts().len()).collect::<Vec<_>>(), [0, 1, 1]);
    assert_eq!(stubs[1].posts()[0].json()["cache_salt"], stubs[2].posts()[0].json()["cache_salt"]);
    gateway.idle().await;
    assert_eq!(gateway.counted("pointsman_tokens_total").await, 15.0);
}

#[tokio::test]
async fn a_stream_that_cannot_be_continued_ends_in_an_error() {
    for (flags, fields) in [
        (&[][..], json!({"seed": 1})),
        (&["--disable-stream-continuation"], json!({})),
        (&["--disable-retries"], json!({})),
        (&["--max-buffered-bytes", "2KiB"], json!({})),
    ] {
        let (gateway, stubs) = fleet(2, flags).await;
        count_words(&stubs, Death::Reset, 1);
        let (reading, is_whole) = read(&gateway, fields.clone()).await;
        assert_eq!((reading.output(), is_whole), (words(BEFORE_DEATH), false), "{flags:?}");
        count_words(&stubs, Death::ErrorEvent, 1);
        assert!(read(&gateway, fields).await.0.text.ends_with("500}}\n\ndata: [DONE]\n\n"), "{flags:?}");
        assert_eq!(posts(&stubs), 2);
        gateway.idle().await;
    }
}

#[tokio::test]
async fn a_request_that_kills_every_worker_is_continued_only_so_often() {
    let (gateway, stubs) = fleet(4, &["--retry-max-retries", "1"]).await;
    count_words(&stubs, Death::Reset, usize::MAX);
    let (reading, is_whole) = read(&gateway, json!({})).await;
    assert_eq!((reading.output(), is_whole, posts(&stubs)), (words(2 * BEFORE_DEATH), false, 2));
    gateway.idle().await;
    assert_eq!(gateway.counted(r#"pointsman_requests_total{route="chat",status="502"}"#).await, 1.0);
}

#[tokio::test]
async fn an_abort_is_passed_on_unless_its_engine_is_exiting() {
    let (gateway, stubs) = fleet(2, &["--health-failure-threshold", "1000"]).await;
    count_words(&stubs, Death::Abort, 1);
    let (reading, is_whole) = read(&gateway, json!({})).await;
    assert!(is_whole && reading.text.contains("abort") && posts(&stubs) == 1, "{}", reading.text);

    count_words(&stubs, Death::Abort, 1);
    stubs.iter().for_each(|stub| stub.page("/health", 503, json!({})));
    assert_eq!(read(&gateway, json!({})).await.0.output(), words(10));
}

#[tokio::test]
async fn an_unstreamed_request_that_an_exiting_engine_has_aborted_is_retried() {
    let (gateway, stubs) = fleet(2, &["--health-failure-threshold", "1000"]).await;
    let text = format!(r#""finish_reason":"abort"{}"#, words(50_000));
    let finish_reason = async |aborts: usize| {
        let requests = Arc::new(AtomicUsize::new(0));
        for stub in &stubs {
            let (requests, text) = (requests.clone(), text.clone());
            stub.on_post(move |call| {
                let reason = if requests.fetch_add(1, SeqCst) < aborts { "abort" } else { "stop" };
                let reply = json!({"choices": [{"content": text, "finish_reason": reason}]});
                async move { call.reply(200, &reply).await }
            });
        }
        let reply = Reply::of(gateway.chat(&chat("Count."))).await.json();
        assert_eq!(reply["choices"][0]["content"], text);
        reply["choices"][0]["finish_reason"].clone()
    };
    assert_eq!(finish_reason(1).await, "abort");
    stubs.iter().for_each(|stub| stub.page("/health", 503, json!({})));
    assert_eq!((finish_reason(0).await, posts(&stubs)), (json!("stop"), 2));
    assert_eq!((finish_reason(1).await, posts(&stubs)), (json!("stop"), 4));
}

#[tokio::test]
async fn a_worker_that_has_closed_its_port_and_sends_nothing_leaves_no_request_hanging() {
    for is_removed in [false, true] {
        let (gateway, stubs) = fleet(2, &QUICK_PROBES).await;
        count_words(&stubs, Death::Hang, 1);
        let mut reading = Reading::of(gateway.chat(&ten_words(json!({})))).await;
        reading.until(" w", BEFORE_DEATH).await;
        assert!(gateway.metric("pointsman_buffered_bytes").await > 0.0);
        let dying = stubs.iter().find(|stub| !stub.posts().is_empty()).unwrap();
        if is_removed {
            gateway.manage(&format!("POST /remove_worker?url={}", dying.url())).await;
        }
        dying.close_port();
        assert_eq!((reading.finish().await, reading.output()), (true, words(10)));
    }
}

#[tokio::test]
async fn any_stream_is_retried_until_its_first_token() {
    let (gateway, stubs) = fleet(2, &["--sse-keepalive-secs", "0.05"]).await;
    let (requests, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(tokio::sync::Semaphore::new(0)));
    for stub in &stubs {
        let (requests, gate) = (requests.clone(), gate.clone());
        stub.on_post(move |mut call| {
            let (number, gate) = (requests.fetch_add(1, SeqCst), gate.clone());
            async move {
                call.start_stream().await;
                call.chunk(&event(&json!({"type": "message_start", "message": {"id": number}}))).await;
                if number == 0 {
                    gate.acquire().await.unwrap().forget();
                    return call.reset();
                }
                call.chunk(&event(&json!({"type": "content_block_delta", "delta": {"text": "a"}}))).await;
                call.chunk("").await;
                call
            }
        });
    }
    let mut reading =
        Reading::of(gateway.request(http::Method::POST, "/v1/messages").json(&ten_words(json!({})))).await;
    reading.until("event: ping", 6).await;
    gate.add_permits(1);
    assert!(reading.finish().await);
    let starts: Vec<_> = reading.events().into_iter().filter_map(|event| event["message"]["id"].as_u64()).collect();
    assert_eq!(starts, [1]);
    eventually("it is counted once", async || gateway.counted("pointsman_requests_total").await == 1.0).await;
}
