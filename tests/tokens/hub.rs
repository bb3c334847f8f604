//! Tokenizers by their Hugging Face id, from a hub that is a stub.

use serde_json::json;

use super::{ids, tokenizer};
use crate::support::{COMPLETIONS, Gateway, MODEL, SCRIPTED_PATH, Stub, command};

#[tokio::test]
async fn a_download_has_the_token_and_is_kept_for_when_the_hub_is_down() {
    let (hub, worker, home) = (Stub::start("").await, Stub::start(MODEL).await, tempfile::tempdir().unwrap());
    hub.page("/acme/model/resolve/v2/tokenizer.json", 200, tokenizer());
    hub.on_post(|mut call| async {
        call.write("HTTP/1.1 200 OK\r\nx-repo-commit: abc\r\ncontent-length: 0\r\n\r\n").await;
        call
    });
    let start = |flags: &[&str]| {
        let mut command = command();
        command.env_clear().env("HF_ENDPOINT", hub.url()).env("HF_TOKEN", "S3CRET").env("HOME", home.path());
        command.args(flags).args(["--policy", SCRIPTED_PATH, "--worker-urls", &worker.url()]);
        command
    };
    drop(Gateway::from_command(&mut start(&[])).await);
    assert!(hub.seen().is_empty());

    for is_up in [true, false] {
        let gateway = Gateway::from_command(&mut start(&["--tokenizer-path", "acme/model@v2"])).await;
        gateway.all_healthy().await;
        gateway.assert_tokens(COMPLETIONS, &json!({"model": MODEL, "prompt": "abc"}), &ids("abc")).await;
        assert!(gateway.log().contains("using a copy") != is_up && !gateway.log().contains("S3CRET"));
        hub.stop().await;
    }
    assert!(hub.seen().iter().all(|seen| seen.header("authorization") == Some("Bearer S3CRET")));
    let output = start(&["config", "check", "--tokenizer-path", "acme/other"]).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("the hub does not give it"));
}

#[tokio::test]
async fn an_id_needs_no_owner_and_its_revision_may_be_a_pull_request() {
    let (hub, home) = (Stub::start("").await, tempfile::tempdir().unwrap());
    hub.page("/gpt2/resolve/refs%2Fpr%2F1/tokenizer.json", 200, tokenizer());
    hub.on_post(|mut call| async {
        call.write("HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await;
        call
    });
    let start = |id: &str| {
        let mut command = command();
        command.env_clear().env("HF_ENDPOINT", hub.url()).env("HOME", home.path()).current_dir(home.path());
        command.args(["--tokenizer-path", id]);
        command
    };
    drop(Gateway::from_command(&mut start("gpt2@refs/pr/1")).await);
    hub.stop().await;
    assert!(Gateway::from_command(&mut start("gpt2@refs/pr/1")).await.log().contains("using a copy"));

    // As Hugging Face's own tools would leave it.
    let theirs = home.path().join(".cache/huggingface/hub/models--gpt2");
    for (path, text) in
        [("refs/refs/pr/2", "abc".to_owned()), ("snapshots/abc/tokenizer.json", tokenizer().to_string())]
    {
        std::fs::create_dir_all(theirs.join(path).parent().unwrap()).unwrap();
        std::fs::write(theirs.join(path), text).unwrap();
    }
    assert!(Gateway::from_command(&mut start("gpt2@refs/pr/2")).await.log().contains("using a copy"));

    for id in ["gpt2@refs/../pr", "gpt2@refs//1", "a/b/c"] {
        let output = start(id).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("neither a folder nor a Hugging Face id"), "{id}");
    }
}
