//! Everything goes wrong at once, for 70,000 requests. The seed fixes what each client asks and the
//! order of the mishaps; how they interleave is up to the machine.

mod replicas;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, eventually};

const SEED: u64 = 6;
const REQUESTS: usize = 70_000;
const CLIENTS: usize = 32;
/// The first never fails. A request may try six, so it can always reach that one.
const WORKERS: usize = 6;
const TENANT_KEYS: [&str; 2] = ["search", "batch"];
const TOKENS_PER_DAY: usize = 1_000_000_000;
const REQUESTS_PER_MISHAP: usize = 250;
const POLICIES: [&str; 6] = ["prefix_hash", "round_robin", "cache_aware", "least_load", "random", "power_of_two"];
/// By this request, the bounded tables and the allocator's pools have filled.
const WARM: usize = 20_000;
/// A leak of 200 bytes a request would exceed it. With no leak, the readings swing by up to 5 MiB.
const MAX_GROWTH_KIB: u64 = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Well,
    Stalled,
    Resetting,
    ResettingMidStream,
    Failing(u16),
}

#[derive(Debug, Default)]
struct Tally {
    whole: AtomicUsize,
    cut_visibly: AtomicUsize,
    left: AtomicUsize,
}

/// Each answer carries its request's id, so that one given to the wrong client shows.
fn answer(id: &str, streamed: bool) -> Vec<String> {
    let event = format!("data: {{\"choices\":[{{\"delta\":{{\"content\":\"{id}\"}}}}]}}\n\n");
    if streamed { vec![event.clone(), event, "data: [DONE]\n\n".into()] } else { vec![format!("{{\"id\":\"{id}\"}}")] }
}

/// All but the last two workers are in the EU. The filter that keeps requests there is pushed.
fn config(stubs: &[Stub], turn: usize) -> String {
    let mut text = String::new();
    for (number, stub) in stubs.iter().enumerate() {
        text += &format!("[[workers]]\nurl = '{}'\nlabels.region = '{}'\n", stub.url(), region_of(number));
    }
    for key in TENANT_KEYS {
        text += &format!("[[tenants]]\nname = '{key}'\napi_key = '{key}'\nweight = {}\n", 1 + turn % 3);
        text += &format!("tokens_per_day = {}\n", TOKENS_PER_DAY + turn);
        text += &format!("priority = {}\nmax_in_flight = {}\n", turn % key.len() % 2, CLIENTS / 2);
    }
    // It has the pushed filter's name, and no request has its header.
    let namesake = format!("{{ filter = 'match_label', settings = {{ header = 'x-{turn:03}', label = 'region' }} }}");
    let fair_share = format!("{{ filter = 'fair_share', settings.max_in_flight = {CLIENTS} }}");
    text + &format!("[[policies]]\nfilters = [{fair_share}, {}]\n", if turn > 0 { &namesake } else { "" })
}

fn region_of(worker: usize) -> &'static str {
    if worker + 2 < WORKERS { "eu" } else { "us" }
}

async fn work(mut call: Call, mood: watch::Receiver<Mood>) -> Call {
    let now = *mood.borrow();
    match now {
        Mood::Stalled => return call.abandoned().await,
        Mood::Resetting => return call.reset(),
        Mood::Failing(status) => return call.reply(status, &json!({})).await,
        Mood::Well | Mood::ResettingMidStream => {}
    }
    let (request, id) = (call.seen.json(), call.seen.header("x-request-id").unwrap());
    let streamed = request["stream"] == true;
    let mut pieces = answer(id, streamed);
    // A stream that is continued comes with what its client has.
    pieces.drain(..request["messages"][1]["content"].as_str().map_or(0, |sent| sent.len() / id.len()));
    if !streamed {
        call.write(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{}", pieces[0].len(), pieces[0])).await;
        return call;
    }
    call.start_stream().await;
    for piece in pieces {
        call.chunk(&piece).await;
        tokio::task::yield_now().await;
        if now == Mood::ResettingMidStream {
            return call.reset();
        }
    }
    call.chunk("").await;
    call
}

async fn ask(gateway: &Gateway, number: usize, tally: &Tally) {
    let mut rng = fastrand::Rng::with_seed(SEED << 32 | number as u64);
    let (id, streamed) = (number.to_string(), rng.bool());
    let prompt = format!("topic {} ", rng.u8(..50)).repeat(rng.usize(1..40)) + &id;
    // A stream with a seed cannot be continued.
    let (seed, messages) = (rng.bool().then_some(1), json!([{"role": "user", "content": prompt}]));
    let body = json!({"stream": streamed, "model": MODEL, "seed": seed, "messages": messages});
    let request = gateway.request(Method::POST, CHAT).header("x-request-id", &id).json(&body);
    let request = request.bearer_auth(rng.choice(TENANT_KEYS).unwrap()).header("x-session-id", rng.u32(..500));
    let sent = if rng.u8(..4) == 0 { request.header("x-region", "eu") } else { request }.send();
    let count = if rng.u8(..25) == 0 {
        // Leaves at some point before the reply's body.
        _ = tokio::time::timeout(Duration::from_millis(rng.u64(..20)), sent).await;
        &tally.left
    } else {
        let response = sent.await.unwrap_or_else(|error| panic!("request {id} got no first byte: {error:?}"));
        let status = response.status();
        match response.text().await {
            Ok(text) => {
                assert_eq!((status.as_u16(), text), (200, answer(&id, streamed).concat()));
                &tally.whole
            }
            Err(error) => {
                assert!(status == 200 && streamed && !error.is_timeout(), "request {id}: {status}, {error:?}");
                &tally.cut_visibly
            }
        }
    };
    count.fetch_add(1, Ordering::Relaxed);
}

async fn wreak_havoc(
    gateway: &Gateway,
    stubs: &[Stub],
    moods: &[watch::Sender<Mood>],
    file: &Path,
    sent: &AtomicUsize,
) {
    let mut rng = fastrand::Rng::with_seed(SEED);
    let admin = async |request| assert_eq!(Reply::of(request).await.status, 200);
    let manage = |action: &str, stub: &Stub| gateway.admin(Method::POST, action).query(&[("url", stub.url())]);
    for turn in 1..REQUESTS / REQUESTS_PER_MISHAP {
        let is_due = async || sent.load(Ordering::Relaxed) >= turn * REQUESTS_PER_MISHAP;
        eventually("the clients get on", is_due).await;
        let victim = rng.usize(1..WORKERS);
        let (stub, mood) = (&stubs[victim], &moods[victim]);
        // It recovers from its last mishap, and the others do not.
        stub.resume();
        stub.stall_gets(false);
        mood.send_replace(Mood::Well);
        add(gateway, stub, victim).await;
        match rng.u8(..14) {
            // Only probes can tell, which takes seconds, so there are few of these.
            _ if turn % 70 == 0 => {
                let series = |name: &str| format!("pointsman_worker_{name}{{worker=\"{}\"", stub.url());
                gateway.metric_reaches(&series("healthy"), 1.0).await;
                stub.stall_gets(true);
                mood.send_replace(Mood::Stalled);
                gateway.metric_reaches(&series("healthy"), 0.0).await;
                gateway.metric_reaches(&series("in_flight"), 0.0).await;
            }
            0 => stub.stop().await,
            1 => _ = mood.send_replace(Mood::Resetting),
            2 => _ = mood.send_replace(Mood::ResettingMidStream),
            3 => _ = mood.send_replace(Mood::Failing(rng.choice([429, 500, 503]).unwrap())),
            4 => admin(manage("/remove_worker", stub)).await,
            5 | 6 => {
                let policy = json!({"policy": rng.choice(POLICIES)});
                admin(gateway.admin(Method::PUT, "/admin/policy").json(&policy)).await;
            }
            7 => {
                let spare =
                    json!({"filter": "match_label", "name": "spare", "settings": {"header": "x-none", "label": "a"}});
                admin(gateway.admin(Method::PUT, "/admin/filter").json(&spare)).await;
                admin(gateway.admin(Method::POST, "/admin/filter/rollback")).await;
            }
            8 => {
                Reply::of(gateway.admin(Method::DELETE, "/admin/policy/trial")).await;
                let trial = gateway.admin(Method::PUT, "/admin/policy/trial?block_secs=0.05&blocks=8");
                admin(trial.json(&json!({"policy": rng.choice(POLICIES)}))).await;
            }
            9 => std::fs::write(file, config(stubs, turn)).unwrap(),
            _ => {}
        }
    }
}

/// It may be there already.
async fn add(gateway: &Gateway, stub: &Stub, number: usize) {
    let worker = json!({"url": stub.url(), "labels": {"region": region_of(number)}});
    Reply::of(gateway.admin(Method::POST, "/workers").json(&worker)).await;
}

/// What a tenant's limit has counted is what the access log has, to the token.
async fn assert_accounts_agree(log: &Path, key: &str, last: &Reply) {
    let [limit, left] = ["limit", "remaining"].map(|name| last.header(&format!("x-ratelimit-{name}-tokens")));
    let read = || std::fs::read_to_string(log).unwrap();
    eventually("it is logged", async || read().contains(last.header("x-request-id")) && read().ends_with('\n')).await;
    let logged = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        let [prompt, output] = ["prompt_tokens", "output_tokens"].map(|name| line[name].as_u64().unwrap());
        // A reply's headers cannot have its own output.
        let counted = if line["request_id"] == last.header("x-request-id") { prompt } else { prompt + output };
        if line["tenant"] == key { counted } else { 0 }
    };
    assert_eq!(read().lines().map(logged).sum::<u64>(), limit.parse::<u64>().unwrap() - left.parse::<u64>().unwrap());
}

fn resident_kib(gateway: &Gateway) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.process.id())).unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
async fn every_request_ends_whole_or_visibly_cut_and_nothing_leaks() {
    let flags = "--health-check-interval-secs 0.2 --worker-startup-check-interval 0.1 --health-check-timeout-secs 1.5 \
        --cb-timeout-duration-secs 0.5 --prefix-index-size 1MiB --session-admission on --config";
    let (stubs, file) = (join_all([MODEL; WORKERS].map(Stub::start)).await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, config(&stubs, 0)).unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let files = [file.path().to_str().unwrap(), "--access-log", log.path().to_str().unwrap()];
    let gateway = Gateway::start(&flags.split_whitespace().chain(files).collect::<Vec<_>>()).await;
    gateway.all_healthy().await;
    let by_region = json!({"filter": "match_label", "settings": {"header": "x-region", "label": "region"}});
    assert_eq!(gateway.manage_with("PUT /admin/filter", by_region).await.status, 200);

    let strays = Arc::new(AtomicUsize::new(0));
    let moods: Vec<_> = stubs.iter().map(|_| watch::Sender::new(Mood::Well)).collect();
    for (number, (stub, mood)) in stubs.iter().zip(&moods).enumerate() {
        let (mood, strays) = (mood.subscribe(), strays.clone());
        stub.on_post(move |call| {
            let is_stray = call.seen.header("x-region").is_some_and(|region| region != region_of(number));
            strays.fetch_add(is_stray.into(), Ordering::Relaxed);
            work(call, mood.clone())
        });
    }

    let (sent, tally) = (AtomicUsize::new(0), Tally::default());
    let client = async || {
        let mut memory = Vec::new();
        while let number @ ..REQUESTS = sent.fetch_add(1, Ordering::Relaxed) {
            if number >= WARM && (number + 1) % 2_500 == 0 {
                memory.push((number, resident_kib(&gateway)));
            }
            ask(&gateway, number, &tally).await;
        }
        memory
    };
    let clients = join_all((0..CLIENTS).map(|_| client()));
    let (memory, ()) = tokio::join!(clients, wreak_havoc(&gateway, &stubs, &moods, file.path(), &sent));
    assert_eq!(strays.load(Ordering::Relaxed), 0, "requests have left the EU");
    assert!(
        !gateway.logged("the config file is reloaded").is_empty() && !gateway.logged("the trial has ended").is_empty()
    );

    // A removed worker has no series, so all come back for their loads to be read.
    for (number, stub) in stubs.iter().enumerate() {
        add(&gateway, stub, number).await;
    }
    assert_eq!(gateway.series("pointsman_worker_in_flight").await.len(), WORKERS);
    gateway.idle().await;
    // Both are sent first, since the stubs answer no probe while this thread reads the log.
    let last = join_all(TENANT_KEYS.map(|key| Reply::of(gateway.chat(&chat("a")).bearer_auth(key)))).await;
    for (key, last) in TENANT_KEYS.iter().zip(&last) {
        assert_accounts_agree(log.path(), key, last).await;
    }

    let mut memory = memory.concat();
    memory.sort_unstable();
    let memory: Vec<_> = memory.into_iter().map(|(_, kib)| kib).collect();
    let retries = gateway.series("pointsman_retries_total").await;
    println!("{tally:?}\nresident KiB: {memory:?}\n{retries:?}");
    // Compiling a policy takes memory for a moment, so it is the lowest readings that are compared.
    let [early, late] = [&memory[..3], &memory[memory.len() - 3..]].map(|readings| *readings.iter().min().unwrap());
    assert!(late <= early + MAX_GROWTH_KIB, "memory grew: {memory:?}");
    assert!(tally.whole.into_inner() > REQUESTS * 9 / 10 && tally.cut_visibly.into_inner() > 0);
    assert!(gateway.metric("pointsman_continued_streams_total").await > 0.0);
    for cause in ["broken", "timeout", "unreachable", "server_error", "busy"] {
        assert!(retries.iter().any(|(series, _)| series.contains(cause)), "nothing was retried as {cause}");
    }
}
