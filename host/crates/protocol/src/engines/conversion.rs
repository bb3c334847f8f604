//! How each engine turns a request into the messages and tools that its chat template gets.

use serde_json::Value;

/// The first release of SGLang that keeps the order of a tool's keys.
const SGLANG_KEEPS_TOOL_ORDER_SINCE: [u32; 3] = [0, 5, 23];

/// How an engine hands a request's tools to the chat template, which may print them as JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ToolLayout {
    /// `name`, `description`, `parameters`.
    #[default]
    NameFirst,
    /// `description`, `name`, `parameters`, with `strict` and `defer_loading` even when they were not sent.
    DescriptionFirst,
    /// The client's order, and then the keys that it left out.
    AsSent,
}

/// What an engine does to a request before its chat template sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conversion {
    /// The engine shows the model the billing line that opens Claude Code's system prompt.
    pub keeps_billing_line: bool,
    pub tool_layout: ToolLayout,
    /// Between the blocks of a system prompt.
    pub system_separator: &'static str,
    /// A user's text stays before the tool results that it precedes. Otherwise all of it follows them.
    pub keeps_block_order: bool,
    /// The engine gives a function's `strict` as false when the request leaves it out.
    pub fills_in_strict: bool,
    /// The roles and types of item that the engine writes in a way that depends on its version and flags.
    pub unpredictable: &'static [&'static str],
}

impl Conversion {
    pub const VLLM: Self = Self {
        keeps_billing_line: false,
        tool_layout: ToolLayout::NameFirst,
        system_separator: "",
        keeps_block_order: false,
        fills_in_strict: false,
        unpredictable: &[],
    };

    pub const SGLANG: Self = Self {
        keeps_billing_line: true,
        tool_layout: ToolLayout::AsSent,
        system_separator: "\n",
        keeps_block_order: true,
        fills_in_strict: true,
        unpredictable: &["thinking", "reasoning", "developer", "system"],
    };

    pub const LLAMACPP: Self = Self::VLLM;

    /// For an engine that does not say what it is.
    pub const PLAIN: Self = Self::VLLM;

    /// Reads SGLang's `/server_info`.
    pub(super) fn of_sglang(info: &Value) -> Self {
        let version = info["version"].as_str().unwrap_or_default();
        let version: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        // A build from source calls itself 0.0.0.
        let is_old = (&[0, 1][..]..&SGLANG_KEEPS_TOOL_ORDER_SINCE[..]).contains(&&version[..]);
        Self { tool_layout: if is_old { ToolLayout::DescriptionFirst } else { ToolLayout::AsSent }, ..Self::SGLANG }
    }
}
