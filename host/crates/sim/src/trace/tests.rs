use std::io::Read;

use anyhow::Result;

use super::recorded::MAX_LINE_BYTES;
use super::*;

fn parse(source: impl Read) -> Result<Trace> {
    read::parse(source, Hints::default())
}

const FIRST: &str = r#"{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}"#;
const SECOND: &str = r#"{"timestamp": 1500, "input_length": 1024, "output_length": 0, "hash_ids": [1, 3]}"#;

fn rows(text: impl AsRef<[u8]>) -> Vec<Row> {
    parse(text.as_ref()).unwrap().rows
}

fn error(text: &str) -> String {
    format!("{:#}", parse(text.as_bytes()).err().unwrap())
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let clean = rows(format!("{FIRST}\n{SECOND}\n"));
    assert_eq!([clean[0].at_ms, clean[1].at_ms], [0.0, 500.0]);
    assert!(clean[0].blocks[0] == clean[1].blocks[0] && clean[0].blocks[1] != clean[1].blocks[1]);
    let respelled = FIRST.replace("600", "600.0").replace("[1,", "[1.0,").replace('{', r#"{"note": [null], "#);
    for text in [
        format!("\u{feff}{FIRST}\r\n\r\n  \r\n{SECOND}"),
        format!("{SECOND}\r{FIRST}\r"),
        format!("{respelled}\n\u{feff}{SECOND}\n\u{1a}"),
    ] {
        assert_eq!(rows(text), clean);
    }
    let utf16 = format!("\u{feff}{FIRST}\r\n{SECOND}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(rows(utf16), clean);
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    for (line, cause) in [
        (FIRST[..30].to_owned(), "ends too early"),
        (FIRST.replace('{', r#"{"version": 3, "#), "upgrade"),
        (FIRST.replace("timestamp", "time"), "timestamp is missing"),
        ("[1]".to_owned(), "one JSON object"),
        (FIRST.replace("1000", "-1"), "timestamp must be a number"),
        (FIRST.replace("600", "16000001"), "input_length must be a whole number from 0 to 16000000"),
        (FIRST.replace("output_length", "out"), "output_length is missing"),
        (FIRST.replace("2]", "null]"), "hash_ids must be"),
        ("x".repeat(MAX_LINE_BYTES + 1), "longer than the limit"),
    ] {
        let message = error(&format!("{FIRST}\r\n\r\n{line}\r\n{SECOND}"));
        assert!(message.starts_with("line 3: ") && message.contains(cause), "{message}");
    }
    assert_eq!(error("\n"), "the trace has no requests");
}

#[test]
fn tokens_without_an_id_share_nothing_and_are_reported() {
    let short = FIRST.replace("600", "2000");
    let hints = Hints { block_tokens: Some(512), ..Hints::default() };
    let trace = read::parse(format!("{short}\n{short}").as_bytes(), hints).unwrap();
    let shared = trace.rows[0].blocks.iter().zip(&trace.rows[1].blocks).map(|(a, b)| a == b);
    assert_eq!(shared.collect::<Vec<_>>(), [true, true, false, false]);
    assert!(trace.caveats[0].starts_with("line 1 and 1 more: hash_ids"), "{:?}", trace.caveats);
}

#[test]
fn damaged_traces_read_alike_wherever_the_reads_split_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2_000 {
        let mut bytes = format!("\u{feff}{FIRST}\r\n{SECOND}\r\n").into_bytes();
        let (at, split) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
        bytes[at] = if rng.bool() { rng.u8(..) } else { rng.choice(*b"\r\n09e-").unwrap() };
        let outcome = |result: Result<Trace>| result.map(|trace| trace.rows).map_err(|error| format!("{error:#}"));
        let whole = outcome(parse(&*bytes));
        assert_eq!(whole, outcome(parse(bytes[..split].chain(&bytes[split..]))));
        for row in whole.unwrap_or_default() {
            assert_eq!(row.blocks.len(), row.block.count(row.input_tokens));
        }
    }
}

fn lines(count: u32, line: impl Fn(u32) -> String) -> String {
    (0..count).map(|number| line(number) + "\n").collect()
}

fn shared_tokens(a: &Row, b: &Row) -> f32 {
    a.blocks.iter().zip(&b.blocks).take_while(|(a, b)| a == b).count() as f32 * a.block.tokens
}

#[test]
fn bailian_has_seconds_small_blocks_and_chains_of_turns() {
    let line = |chat: u32| {
        let (parent, time) = (if chat.is_multiple_of(3) { -1 } else { i64::from(chat) - 1 }, f64::from(chat) * 1.5);
        let sizes = format!(r#""input_length": 40, "output_length": 5, "hash_ids": [7, 8, {chat}]"#);
        format!(r#"{{"chat_id": {chat}, "parent_chat_id": {parent}, "timestamp": {time}, {sizes}}}"#)
    };
    let rows = rows(lines(6, line));
    assert_eq!((rows[5].at_ms, shared_tokens(&rows[0], &rows[1])), (7500.0, 32.0));
    assert_eq!(rows.iter().map(|row| row.session.unwrap()).collect::<Vec<_>>(), [0, 0, 0, 3, 3, 3]);
}

#[test]
fn a_block_size_or_a_unit_is_worked_out_or_asked_for() {
    let trace = |time: fn(u32) -> f64, ids: fn(u32) -> u32| {
        lines(40, |at| {
            let (time, ids) = (time(at), (0..ids(at)).collect::<Vec<_>>());
            format!(r#"{{"timestamp": {time}, "input_length": 640, "output_length": 5, "hash_ids": {ids:?}}}"#)
        })
    };
    let second = |at| f64::from(at) * 1e3;
    assert_eq!(rows(trace(second, |_| 10))[0].block.tokens, 64.0);
    assert!(error(&trace(second, |at| 3 + at)).contains("--block-tokens"));
    for time in [|at| f64::from(at) * 1.5, |at| f64::from(at) * 1e6] {
        assert!(error(&trace(time, |_| 2)).contains("--time-unit"));
    }
    let hints = Hints { time_unit: Some(TimeUnit::Seconds), ..Hints::default() };
    assert_eq!(read::parse(trace(f64::from, |_| 2).as_bytes(), hints).unwrap().rows[1].at_ms, 1000.0);
    assert_eq!(rows(trace(|at| 1.7e9 + f64::from(at), |_| 2))[1].at_ms, 1000.0);
    assert_eq!(rows(trace(|at| 1.7e12 + f64::from(at), |_| 2))[1].at_ms, 1.0, "a recorded burst");
}

#[test]
fn a_later_turn_of_aiperf_adds_to_its_history_after_a_delay() {
    let first =
        r#"{"session_id": "a", "timestamp": 0, "input_length": 1100, "output_length": 100, "hash_ids": [1, 2, 3]}"#;
    let later = r#"{"session_id": "a", "delay": 500, "input_length": 900, "output_length": 10, "hash_ids": [4, 5]}"#;
    let rows = rows(format!("{first}\n{later}\n{later}"));
    assert_eq!(
        rows.iter().map(|row| (row.input_tokens, row.follows_reply)).collect::<Vec<_>>(),
        [(1100, false), (2100, true), (3010, true)]
    );
    assert_eq!([shared_tokens(&rows[0], &rows[1]), shared_tokens(&rows[1], &rows[2])], [1024.0, 2048.0]);
}

#[test]
fn the_tables_of_azure_and_burstgpt_read_as_published_or_as_a_spreadsheet_saves_them() {
    let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,900,10\n2023-11-16 18:17:04.4799600+00:00,900,3";
    let burst = "Timestamp,Session ID,Model,Request tokens,Response tokens,Log Type\n5,,GPT-4,900,10,API log\n5.5,x,GPT-4,900,3,API log";
    for text in [azure, burst] {
        let clean = rows(text);
        assert_eq!((clean[1].at_ms, clean[1].input_tokens, clean[1].output_tokens), (500.0, 900, 3));
        assert_eq!(shared_tokens(&clean[0], &clean[1]), 0.0);
        assert_eq!(
            rows(format!("\u{feff}An export\r\n\r\n{}\r\n;;\r\n", text.replace(',', ";").replace('\n', "\r\n"))),
            clean
        );
        assert!(error(&text.replace("900,3", "1.200,3")).starts_with("line 3: "));
    }
    assert_eq!(rows(burst)[1].details().model.as_deref(), Some("GPT-4"));
    assert!(error(&azure.replace("2023-11-16 18:17:03.9799600", "11/16/2023 18:17")).contains("TIMESTAMP must be"));
    assert!(error("time,in,out\n1,2,3").contains("ContextTokens"));
}

#[test]
fn vidurs_tables_read_with_ids_or_without_and_with_times_or_for_agents() {
    let plain = rows("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n4.314579,396.0,109\n");
    assert_eq!((plain[1].at_ms.round(), plain[1].input_tokens, plain[1].output_tokens), (4315.0, 396, 109));
    let header = "arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size,session_id";
    let with_ids = rows(format!("{header}\n0,48,16,\"[1, 2, 3, 4]\",16,7\n1,48,16,1|2|5|6,16,7"));
    assert_eq!((shared_tokens(&with_ids[0], &with_ids[1]), with_ids[1].input_tokens), (32.0, 48));
    assert!(error(&format!("{header}\n0,48,16,1-4,16,7")).contains("block_hash_ids must be"));

    let lengths =
        "num_prefill_tokens,num_decode_tokens,num_total_tokens,pd_ratio\n3772,54,3826,69.85\n2015,156,2171,12.9";
    assert!(error(lengths).contains("--agents"));
    let for_agents = read::parse(lengths.as_bytes(), Hints { is_for_agents: true, ..Hints::default() }).unwrap();
    assert_eq!(for_agents.rows[1].input_tokens, 2015);
}

/// Its second request has another start than its first. A sub-agent begins at 20 s, with a request at `sub_agents_t`.
fn session(scope: &str, sub_agents_t: f64) -> serde_json::Value {
    let request = |t: f64, kind: &str, ids: &[u64]| serde_json::json!({"t": t, "type": kind, "model": "m", "in": ids.len() * 64 + 10, "out": 0, "hash_ids": ids, "think_time": 1.5});
    let sub_agent =
        serde_json::json!({"t": 20, "type": "subagent", "requests": [request(sub_agents_t, "n", &[1, 2, 9])]});
    let requests = [request(0.0, "s", &[1, 2]), request(6.0, "n", &[3]), sub_agent];
    serde_json::json!({"id": "a", "block_size": 64, "hash_id_scope": scope, "requests": requests})
}

#[test]
fn agent_sessions_have_whole_prompts_sub_agents_and_ids_of_their_own() {
    let clean = rows(session("local", 21.0).to_string());
    let facts = |row: &Row| (row.at_ms, row.input_tokens, row.session, row.pause_ms, row.details().is_streamed);
    assert_eq!(facts(&clean[1]), (6000.0, 74, clean[0].session, Some(1500.0), Some(false)));
    assert!(clean[2].at_ms == 21_000.0 && clean[2].session != clean[0].session);
    assert_eq!(shared_tokens(&clean[0], &clean[2]), 128.0);
    assert_eq!(rows(format!("\u{feff}\r\n{:#}\r\n", session("local", 1.0)).replace('\n', "\r\n")), clean);

    for (scope, shared) in [("local", 0.0), ("global", 128.0)] {
        let two = rows(format!("{0}\n{0}", session(scope, 21.0)));
        assert_eq!(shared_tokens(&two[0], &two[1]), shared);
    }
    let wrong = session("local", 21.0).to_string().replace("202", "-1");
    assert!(error(&wrong).starts_with("session 1: request 3: request 1: in must be a whole number"));
}

#[test]
fn a_damaged_session_is_refused_or_has_a_block_for_every_token() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2_000 {
        let mut bytes = session("local", 21.0).to_string().into_bytes();
        let at = rng.usize(..bytes.len());
        bytes[at] = if rng.bool() { rng.u8(..) } else { rng.choice(*b"09e-,").unwrap() };
        for row in parse(&*bytes).map(|trace| trace.rows).unwrap_or_default() {
            assert!(row.blocks.len() == row.block.count(row.input_tokens) && row.at_ms >= 0.0);
        }
    }
}
