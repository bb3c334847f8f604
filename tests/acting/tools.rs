//! What `explain`, `policy replay`, `policy check` and the simulator make of rules that act.

use super::{FILTER_PATH, SCRIPTED};
use crate::commands::pointsman;
use crate::support::{Reply, SCRIPTED_PATH, chat, fleet};

#[tokio::test]
async fn explain_and_replay_show_effects_and_counters_but_no_value_or_key() {
    let (gateway, _stubs) = fleet(1, &SCRIPTED).await;
    let script = "limit calls 9; set-field /user \"S3CRET\"; set-header x-a S3CRET";
    for id in ["first", "second"] {
        let request = gateway.chat(&chat("a")).header("x-request-id", id).header("x-user", "S3CRET");
        Reply::of(request.header("x-script", script).header("x-filter-script", "cap 5")).await.served_by();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let explained = gateway.typed(&["explain", "second", "--save", path]).await.ok().to_owned();
    for words in ["Counter calls, over 60 s: 1", "Effect of scripted_filter: ", "/user", "x-a"] {
        assert!(explained.contains(words), "{words} in {explained}");
    }
    assert!(!(explained + &std::fs::read_to_string(path).unwrap()).contains("S3CRET"));

    let replay = async |script| pointsman(&["policy", "replay", path, SCRIPTED_PATH, "--header", script]).await;
    assert!(replay("x-script=limit calls 1").await.ok().contains("429"));
    let replayed = replay("x-script=limit calls 2; remove-field /seed").await;
    assert!(replayed.ok().contains("the same worker") && replayed.ok().contains("/seed"), "{replayed:?}");
}

#[tokio::test]
async fn a_check_lists_what_a_rule_does_and_fails_one_that_edits_the_prompt() {
    let check = async |script| pointsman(&["policy", "check", FILTER_PATH, "--max-secs=0.2", "--set", script]).await;
    let checked = check("select=set-field /seed 1; send * small").await;
    assert!(checked.ok().contains("/seed") && checked.ok().contains("small"), "{checked:?}");
    let refused = check("select=remove-field /prompt").await;
    assert!(refused.status != Some(0) && refused.stdout.contains("part of the prompt"), "{refused:?}");
}

#[tokio::test]
async fn a_simulation_follows_limits_and_caps_on_output() {
    let simulate = async |script: &str| {
        let flags = "simulate --workers 2 --requests 40 --policy round_robin --json - --filter".split(' ');
        let flags: Vec<_> = flags.chain([FILTER_PATH, "--filter-set", script]).collect();
        pointsman(&flags).await.json()["policies"][0].take()
    };
    let [free, capped, limited] =
        [simulate("select=").await, simulate("select=cap 1").await, simulate("select=limit all 3").await];
    let mean = |report: &serde_json::Value| report["total_ms"]["mean"].as_f64().unwrap_or_else(|| panic!("{report}"));
    assert!(mean(&capped) < mean(&free));
    assert!(limited["served"].as_u64().unwrap() < free["served"].as_u64().unwrap() / 2, "{limited}");
}
