use super::*;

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
        ("[1]".to_owned(), "one JSON object"),
        (FIRST.replace("1000", "-1"), "timestamp must be milliseconds"),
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
    let trace = parse(format!("{short}\n{short}").as_bytes()).unwrap();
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
            assert_eq!(row.blocks.len() as u32, row.input_tokens.div_ceil(BLOCK_TOKENS));
        }
    }
}
