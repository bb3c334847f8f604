//! Tells what a path does to an engine, however it is spelled.
//!
//! A path is harmless only if an engine's file lists it. Of the others, those that control an engine are known by their
//! words, since engines and trainers add such routes with every release.

use crate::engines;
pub use crate::percent::canonical;
use crate::percent::decoded;

/// Parts of a word that mark control wherever they stand.
const STEMS: &[&str] =
    &["weight", "adapter", "profil", "cache", "sleep", "wake", "shutdown", "elastic", "checkpoint", "dump", "worker"];
/// Whole words, as set apart by anything but a letter or digit.
const WORDS: &[&str] = &[
    "abort",
    "add",
    "admin",
    "attach",
    "clear",
    "collective",
    "configure",
    "continue",
    "control",
    "corpora",
    "corpus",
    "debug",
    "destroy",
    "detach",
    "eplb",
    "erase",
    "expert",
    "fault",
    "flush",
    "freeze",
    "gc",
    "init",
    "internal",
    "kill",
    "linker",
    "lora",
    "loras",
    "memory",
    "pause",
    "proxy",
    "release",
    "reload",
    "remove",
    "reset",
    "remote",
    "restart",
    "restore",
    "resume",
    "rpc",
    "save",
    "scale",
    "set",
    "slots",
    "slow",
    "start",
    "stop",
    "switch",
    "terminate",
    "trace",
    "unload",
    "update",
];
/// Routes with these words only report when read, and change the engine when written to.
const WORDS_WHEN_WRITTEN: &[&str] = &["load", "models", "props", "tools"];
/// What is stored under these is a client's own data, and no description of the engine.
const CLIENT_DATA: &[&str] = &[
    "responses",
    "conversations",
    "files",
    "batches",
    "images",
    "videos",
    "meshes",
    "audio",
    "chat",
    "actions",
    "stream",
];

/// The only route that is relayed as a WebSocket.
pub const REALTIME: &str = "/v1/realtime";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathKind {
    Harmless,
    Control,
    Unknown,
    /// A handshake at [`REALTIME`].
    WebSocket,
    /// The path has dot segments, control characters or several layers of encoding, so servers disagree on where it leads.
    Ambiguous,
}

pub fn classify(path: &str, writes: bool) -> PathKind {
    let is_dots = |segment: &str| matches!(segment.trim(), "." | "..");
    let is_plain = |path: &String| {
        path.starts_with('/') && !path.contains(char::is_control) && !path.split(['/', '\\', ';']).any(is_dots)
    };
    let Some(plain) = decoded(path).filter(is_plain) else { return PathKind::Ambiguous };
    let marks_control = |word: &str| {
        STEMS.iter().any(|stem| word.contains(stem))
            || WORDS.contains(&word)
            || (writes && WORDS_WHEN_WRITTEN.contains(&word))
    };
    // A proxy on the way may undo a layer of encoding, and the engine would then see another route than we do.
    let path = canonical(path);
    if path.contains('%') {
        PathKind::Ambiguous
    } else if engines::is_harmless(&path, writes) {
        PathKind::Harmless
    } else if plain.split(|c: char| !c.is_ascii_alphanumeric()).any(marks_control) {
        PathKind::Control
    } else {
        PathKind::Unknown
    }
}

/// Whether the path belongs to Anthropic's API.
pub fn is_anthropic(path: &str) -> bool {
    canonical(path).strip_prefix("/v1/messages").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether the answer may be an engine's description of itself, with its secrets.
pub fn describes_engine(path: &str, writes: bool) -> bool {
    let path = decoded(path).unwrap_or_default();
    let is_client_data =
        path.strip_prefix("/v1/").is_some_and(|rest| CLIENT_DATA.iter().any(|collection| rest.starts_with(collection)));
    ["info", "config", "args", "state", "props"].iter().any(|word| path.contains(word)) || !(writes || is_client_data)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTROL: &str = "/reset_prefix_cache /reset_mm_cache /flush_cache /sleep /wake_up /pause /resume /start_profile \
        /stop_profile /v1/load_lora_adapter /v1/unload_lora_adapter /lora-adapters /collective_rpc /update_weights \
        /update_weights_from_disk /init_weight_transfer_engine /get_weights_by_name /release_memory_occupation \
        /pause_generation /continue_generation /abort_request /set_internal_state /configure_logging /slow_down \
        /scale_elastic_ep /freeze_gc /slots/0 /props /models/load /models/unload /hicache/storage-backend \
        /start_expert_distribution_record /save_sharded_model /adapters/x /init_broadcaster \
        /checkpoint/prepare /checkpoint/restore /fault_tolerance/apply /abort_requests /inference/v1/abort_requests \
        /reset_encoder_cache /pd_role_switch /add_external_corpus /remove_external_corpus /dumper/x /set_trace_level \
        /weights_checker /begin_weight_update /send_weights_to_remote_instance /cors-proxy /models /tools \
        /workers /add_worker /list_external_corpora /internal/peer /unified-cache/external-linker \
        /is_scaling_elastic_ep /remote_instance_transfer_engine_info /checkpoint/status /v1/merge_lora_weights /v1/set_lora";

    #[test]
    fn routes_that_only_use_an_engine_pass() {
        let paths = "/tokenize /detokenize /v1/score /pooling /classify /v1/audio/transcriptions /apply-template \
            /infill /v1/messages/count_tokens /v1/responses/resp_1/cancel /v1/chat/completions/render \
            /v1/chat/completions/batch /v1/completions/derender /v1/messages/render /cohere/v2/chat /v2/embed /score \
            /generative_scoring /v1/decisions /v1/systemone /v1/audio/translations /encode /v1/classify /v1/tokenize \
            /open_session /close_session /parse_function_call /separate_reasoning /api/chat /api/generate /api/show \
            /v1/videos /v1/streams/lookup";
        for path in paths.split_whitespace() {
            assert_eq!(classify(path, true), PathKind::Harmless, "{path}");
        }
        for path in [
            "/props",
            "/load",
            "/get_load",
            "/v1/loads",
            "/version",
            "/get_server_info",
            "/is_sleeping",
            "/weight_info",
        ] {
            assert_eq!(classify(path, false), PathKind::Harmless, "{path}");
        }
    }

    #[test]
    fn a_route_that_no_engine_lists_or_that_only_wraps_others_is_not_harmless() {
        for path in ["/v2/apply_patch", "/invocations", "/vertex_generate", "/predict", "/v1/responses/a/b", "/version"]
        {
            assert_eq!(classify(path, true), PathKind::Unknown, "{path}");
        }
        for path in ["/metrics", "/prometheus/metrics", "/kv_event_sources", "/v1/videos", "/openapi.json"] {
            assert_eq!(classify(path, false), PathKind::Unknown, "{path}");
        }
    }

    #[test]
    fn no_spelling_of_a_control_route_passes() {
        let mut rng = fastrand::Rng::with_seed(5);
        for path in CONTROL.split_whitespace().cycle().take(5000) {
            let respell = |c: char| match rng.u8(..12) {
                0 => format!("%{:02x}", c as u8),
                1 => format!("%25{:02X}", c as u8),
                2 => c.to_ascii_uppercase().to_string(),
                3..6 if c == '/' => rng.choice(["//", "/./", "/x/../", "/\\", "/;a/"]).unwrap().to_owned(),
                _ => c.to_string(),
            };
            let spelled =
                path.chars().map(respell).collect::<String>() + rng.choice(["", "/", ";x", "%20", "%00"]).unwrap();
            assert!(matches!(classify(&spelled, true), PathKind::Control | PathKind::Ambiguous), "{spelled}");
        }
    }
}
