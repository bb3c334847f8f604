//! What a newcomer runs first: the demo, a mock worker and the help.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::{CHAT, Gateway, Reply, command};

struct Process(Child);

impl Process {
    /// Starts the binary, and returns its output up to the first line that has `last`.
    fn start(arguments: &[&str], last: &str) -> (Self, Vec<String>) {
        let mut process = Self(command().args(arguments).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines: Vec<String> = Vec::new();
        let mut output = BufReader::new(process.0.stdout.as_mut().unwrap()).lines();
        while lines.last().is_none_or(|line| !line.contains(last)) {
            lines.push(output.next().expect("the process ended").unwrap());
        }
        (process, lines)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[tokio::test]
async fn the_demo_shows_its_routing_and_its_curl_line_works() {
    let (_demo, lines) = Process::start(&["demo", "--port", "0", "--admin-port", "0"], "/metrics");
    let rows: Vec<Vec<&str>> =
        lines.iter().filter(|line| line.contains(" in flight")).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 18, "{lines:#?}");
    assert!(rows.iter().any(|row| row[1] != rows[0][1]), "one worker got everything");
    assert!(rows.iter().any(|row| row[3].parse::<u32>().unwrap() > 1000), "no turn found its prefix cached");

    let curl = lines.iter().find(|line| line.contains(" -d ")).unwrap();
    let (url, body) = (curl.split_whitespace().nth(1).unwrap(), curl.rsplit('\'').nth(1).unwrap());
    let reply = Reply::of(crate::support::client().post(url).body(body.to_owned())).await;
    assert!(reply.json()["choices"][0]["message"]["content"].is_string(), "{reply:?}");
}

#[tokio::test]
async fn a_mock_worker_streams_and_reports_what_it_had_cached() {
    let (_worker, lines) =
        Process::start(&["mock-worker", "--port", "0", "--model", "m", "--decode-ms", "0"], "http://");
    let gateway = Gateway::start(&["--worker-urls", lines[0].rsplit(' ').next().unwrap()]).await;
    gateway.all_healthy().await;
    let body = json!({"model": "m", "stream": true, "max_tokens": 3, "messages": [{"content": "four".repeat(400)}]});
    for cached in [0, 400] {
        let text = String::from_utf8(gateway.post(CHAT, &body).await.body.into()).unwrap();
        let events: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        assert_eq!((events.len(), events[3]), (4, "[DONE]"));
        let last: Value = serde_json::from_str(events[2]).unwrap();
        assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
    }
}

#[test]
fn the_help_fits_a_screen_and_there_are_a_version_and_completions() {
    let printed = |arguments: &[&str]| String::from_utf8(command().args(arguments).output().unwrap().stdout).unwrap();
    let help = printed(&["--help"]);
    assert!(help.lines().count() <= 36 && help.contains("--worker-urls") && help.contains("--help-all"), "{help}");
    assert_eq!(printed(&["--version"]).trim(), concat!("pointsman ", env!("CARGO_PKG_VERSION")));
    for shell in ["bash", "zsh", "fish"] {
        assert!(printed(&["completions", shell]).contains("tokenizer-path"), "{shell}");
    }
}
