//! Real tokenizers, against what vLLM and transformers made of the same requests.

use std::process::Command;

use serde_json::Value;

use super::{TEMPLATE_PATH, tokenizing};
use crate::support::{CHAT, MODEL, json_lines, setting};

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

async fn agrees(source: &str, flags: &[&str], cases: Vec<Value>) {
    let (gateway, _stubs) = tokenizing(source, flags).await;
    assert!(cases.len() >= 5);
    for mut case in cases {
        case["request"]["model"] = MODEL.into();
        let ids: Vec<u32> = serde_json::from_value(case["token_ids"].take()).unwrap();
        gateway.assert_tokens(CHAT, &case["request"], &ids).await;
    }
}

#[tokio::test]
#[ignore = "downloads a tokenizer from Hugging Face"]
async fn the_ids_are_those_that_vllm_reported() {
    agrees(SMOL, &[], json_lines("vllm/kv_prompts.jsonl")).await;
}

#[tokio::test]
#[ignore = "needs the transformers Python package, and downloads tokenizers from Hugging Face"]
async fn the_ids_are_those_of_transformers_on_templates_that_render_tools() {
    for (source, flags) in [("HuggingFaceTB/SmolLM3-3B", &[][..]), (SMOL, &["--chat-template", TEMPLATE_PATH])] {
        let mut python = Command::new(setting("POINTSMAN_TEST_PYTHON"));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/tokens/reference.py"));
        // A template may print the date.
        let output = python.env("TZ", "UTC").arg(source).args(flags.last()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        agrees(source, flags, serde_json::from_slice(&output.stdout).unwrap()).await;
    }
}
