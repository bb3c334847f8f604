//! Which code turns an engine's requests into prompts, and the settings that change what that code does.

use serde_json::Value;

use crate::prompt::{BillingLine, Route};

/// The first release of SGLang that keeps the order of a tool's keys.
const SGLANG_KEEPS_TOOL_ORDER_SINCE: [u32; 3] = [0, 5, 23];
/// The first release whose handling of system turns and of reasoning is known.
const SGLANG_IS_KNOWN_SINCE: [u32; 2] = [1, 0];

/// The template arguments whose defaults are read from an engine's settings. All are true or false.
const SWITCHES: [&str; 4] = ["enable_thinking", "thinking", "preserve_thinking", "clear_thinking"];
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Whether the SGLang that gave this server info is older than a release.
pub(super) fn is_before(info: &Value, release: &[u32]) -> bool {
    let version = info["version"].as_str().unwrap_or_default();
    let version: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    // A build from source calls itself 0.0.0.
    (&[0, 1][..]..release).contains(&&version[..])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    Vllm(VllmFrontend),
    Sglang(SglangSettings),
    LlamaCpp(TemplateCaps),
}

/// vLLM has two HTTP servers, which convert some requests differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VllmFrontend {
    Python,
    Rust,
    /// The engine has not said. It is taken for the Python one, which is the default.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SglangSettings {
    /// A tool's keys reach the template in the client's order.
    pub keeps_tool_order: bool,
    /// The release places system turns and reasoning in ways that are not modelled.
    pub is_old: bool,
    /// A system message stays where it is. None if the engine does not say.
    pub supports_inline_system: Option<bool>,
    pub reasoning_parser: ReasoningParser,
    /// The tool call parser changes how the tools of `/v1/responses` are shown.
    pub has_own_tool_format: bool,
    /// None if the engine has a default that is not known here.
    pub template_defaults: Option<TemplateDefaults>,
}

/// SGLang's `--reasoning-parser`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningParser {
    Absent,
    Known {
        /// What the parser writes before and after the reasoning of an earlier turn.
        marks: [&'static str; 2],
        /// The template argument that turns thinking on and off.
        switch: Option<&'static str>,
    },
    Unknown,
}

/// SGLang's `--default-chat-template-kwargs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TemplateDefaults {
    switches: [Option<bool>; SWITCHES.len()],
    pub reasoning_effort: Option<&'static str>,
}

/// What llama.cpp found its chat template to accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TemplateCaps {
    pub string_content: bool,
    pub typed_content: bool,
    pub system_role: bool,
    /// A call's arguments as an object, and not as JSON in a string.
    pub object_arguments: bool,
}

impl Conversion {
    pub const VLLM: Self = Self::Vllm(VllmFrontend::Unknown);

    pub const SGLANG: Self = Self::Sglang(SglangSettings {
        keeps_tool_order: true,
        is_old: false,
        supports_inline_system: None,
        reasoning_parser: ReasoningParser::Unknown,
        has_own_tool_format: false,
        template_defaults: Some(TemplateDefaults { switches: [None; SWITCHES.len()], reasoning_effort: None }),
    });

    pub const LLAMACPP: Self = Self::LlamaCpp(TemplateCaps {
        string_content: true,
        typed_content: false,
        system_role: true,
        object_arguments: true,
    });

    /// For an engine that does not say what it is.
    pub const PLAIN: Self = Self::VLLM;

    pub fn billing_line(self, route: Route) -> BillingLine {
        match self {
            Self::Vllm(_) => BillingLine::Dropped,
            Self::LlamaCpp(_) if route == Route::Messages => BillingLine::KeptWithoutStamp,
            Self::Sglang(_) | Self::LlamaCpp(_) => BillingLine::Kept,
        }
    }

    /// Reads vLLM's `/version`.
    pub(super) fn of_vllm(page: &Value) -> Self {
        Self::Vllm(match (page.get("version"), page.get("rust_frontend_version")) {
            (_, Some(_)) => VllmFrontend::Rust,
            (Some(_), None) => VllmFrontend::Python,
            (None, None) => VllmFrontend::Unknown,
        })
    }

    /// Reads SGLang's `/server_info`.
    pub(super) fn of_sglang(info: &Value) -> Self {
        Self::Sglang(SglangSettings {
            keeps_tool_order: !is_before(info, &SGLANG_KEEPS_TOOL_ORDER_SINCE),
            is_old: is_before(info, &SGLANG_IS_KNOWN_SINCE),
            supports_inline_system: info["supports_inline_system"].as_bool(),
            reasoning_parser: info["reasoning_parser"].as_str().map_or(ReasoningParser::Absent, ReasoningParser::named),
            has_own_tool_format: info["tool_call_parser"] == "muse",
            template_defaults: TemplateDefaults::read(&info["default_chat_template_kwargs"]),
        })
    }

    /// Reads llama.cpp's `/props`.
    pub(super) fn of_llamacpp(props: &Value) -> Self {
        let supports = |what: &str| props["chat_template_caps"][format!("supports_{what}")].as_bool();
        Self::LlamaCpp(TemplateCaps {
            string_content: supports("string_content").unwrap_or(true),
            typed_content: supports("typed_content").unwrap_or(false),
            system_role: supports("system_role").unwrap_or(true),
            object_arguments: supports("object_arguments").unwrap_or(true),
        })
    }
}

impl ReasoningParser {
    /// The parsers that are left out have rules of their own for a request's reasoning effort.
    fn named(name: &str) -> Self {
        let think = ["<think>", "</think>"];
        let (marks, switch) = match name {
            "qwen3"
            | "qwen3-thinking"
            | "glm45"
            | "nemotron_3"
            | "minimax"
            | "mimo"
            | "dots"
            | "ling3"
            | "interns1"
            | "nanbeige"
            | "poolside_v1"
            | "granite_thinking_parser"
            | "xing4_0" => (think, Some("enable_thinking")),
            "deepseek-v3" | "deepseek-v4" | "deepseek-v41" | "kimi_k2" => (think, Some("thinking")),
            "deepseek-r1" | "minimax-append-think" | "step3" | "step3p5" | "step5" | "gigachat35" => (think, None),
            "gemma4" => (["<|channel>thought\n", "<channel|>"], Some("enable_thinking")),
            "gpt-oss" => (["<|channel|>analysis<|message|>", "<|end|>"], None),
            "kimi" => (["◁think▷", "◁/think▷"], None),
            "apertus2509" => (["<|inner_prefix|>", "<|inner_suffix|>"], None),
            "cohere_command4" => (["<|START_THINKING|>", "<|END_THINKING|>"], None),
            _ => return Self::Unknown,
        };
        Self::Known { marks, switch }
    }
}

impl TemplateDefaults {
    fn read(given: &Value) -> Option<Self> {
        let mut defaults = Self { switches: [None; SWITCHES.len()], reasoning_effort: None };
        for (name, value) in given.as_object().into_iter().flatten() {
            if name == "reasoning_effort" {
                defaults.reasoning_effort = Some(EFFORTS.into_iter().find(|effort| value == effort)?);
            } else {
                defaults.switches[SWITCHES.iter().position(|switch| name == switch)?] = Some(value.as_bool()?);
            }
        }
        Some(defaults)
    }

    pub fn switches(self) -> impl Iterator<Item = (&'static str, bool)> {
        SWITCHES.into_iter().zip(self.switches).filter_map(|(name, value)| Some((name, value?)))
    }
}
