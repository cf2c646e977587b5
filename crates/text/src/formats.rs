//! How model families mark tool calls and reasoning, and how a chat template gives that away.

use std::fmt;
use std::str::FromStr;

use crate::markup::{DEEPSEEK, DSML};

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// A JSON object in `<tool_call>` tags, as in Hermes and Qwen.
    Hermes,
    /// `<function=NAME>` and `<parameter=KEY>` elements in `<tool_call>` tags.
    Qwen3Coder,
    /// JSON objects that open the answer, or follow `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS]` and a JSON list, or a name and its arguments.
    Mistral,
    /// A JSON list that opens the answer, or follows `<|tool_call|>`.
    Granite,
    /// A JSON list in `<TOOLCALL>` tags, as in Nemotron Nano 2.
    Nemotron,
    /// `<|tool_call>call:NAME{key:value}<tool_call|>`, with `<|"|>` around strings.
    Gemma4,
    /// A section of calls, each with `function`, a name and JSON in a code fence, as in R1 too.
    DeepSeekV3,
    /// The same section, with only a name and JSON in each call.
    DeepSeekV31,
    /// [`Self::MiniMaxM2`]'s elements with `｜DSML｜` in each tag, and a mark on each string.
    DeepSeekV32,
    /// A section of calls, each with `functions.NAME:N` and JSON.
    KimiK2,
    /// A name, and `<arg_key>` and `<arg_value>` elements, in `<tool_call>` tags.
    Glm,
    /// `<invoke name="NAME">` and `<parameter name="KEY">` elements in `<minimax:tool_call>` tags.
    MiniMaxM2,
    /// A message to the tool, as in gpt-oss.
    Harmony,
}

/// How a model sets its reasoning apart from its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// `<think>` tags, as in DeepSeek-R1 and Qwen3.
    Think,
    /// `[THINK]` tags.
    Mistral,
    /// A sentence before each part.
    Granite,
    /// A channel that is labelled `thought`.
    Gemma4,
    /// A message in the `analysis` channel, as in gpt-oss.
    Harmony,
}

/// A parser's name that is not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no parser {name:?}; use one of {}", known.join(", "))]
pub struct UnknownFormat {
    name: String,
    known: Vec<&'static str>,
}

impl ToolFormat {
    /// For a model that has none of its own.
    pub(crate) const STANDARD: Self = Self::Hermes;

    /// vLLM's names, and those of the plugins for it that model cards name.
    const NAMES: &[(&str, Self)] = &[
        ("hermes", Self::Hermes),
        ("qwen3_coder", Self::Qwen3Coder),
        ("qwen3_xml", Self::Qwen3Coder),
        ("nemotron_json", Self::Nemotron),
        ("llama3_json", Self::Llama3),
        ("mistral", Self::Mistral),
        ("granite", Self::Granite),
        ("gemma4", Self::Gemma4),
        ("deepseek_v3", Self::DeepSeekV3),
        ("deepseek_v31", Self::DeepSeekV31),
        ("deepseek_v32", Self::DeepSeekV32),
        ("kimi_k2", Self::KimiK2),
        ("glm45", Self::Glm),
        ("glm47", Self::Glm),
        ("minimax_m2", Self::MiniMaxM2),
        ("openai", Self::Harmony),
    ];

    /// What only that family's templates contain. The first to match counts.
    const SIGNS: &[(&[&str], Self)] = &[
        (&["<|start|>", "<|channel|>", "<|message|>"], Self::Harmony),
        (&["<|tool_call>", "<tool_call|>"], Self::Gemma4),
        (&["<tool_call>", "<function=", "<parameter="], Self::Qwen3Coder),
        (&["<tool_call>", "<arg_key>", "<arg_value>"], Self::Glm),
        (&["<minimax:tool_call>"], Self::MiniMaxM2),
        (&[DSML, "function_calls>"], Self::DeepSeekV32),
        (&["<|im_middle|>", "tool_declare"], Self::KimiK2),
        (&["<tool_call>", "</tool_call>"], Self::Hermes),
        (&[DEEPSEEK.open, "```json"], Self::DeepSeekV3),
        (&[DEEPSEEK.open], Self::DeepSeekV31),
        (&["<TOOLCALL>"], Self::Nemotron),
        (&["[TOOL_CALLS]"], Self::Mistral),
        (&["<|tool_call|>"], Self::Granite),
        (&["<|start_header_id|>", "ipython"], Self::Llama3),
    ];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.iter().map(|&(_, format)| format)
    }

    /// Whether the published templates of this format print calls, but not the tools.
    pub(crate) fn needs_description(self) -> bool {
        matches!(self, Self::DeepSeekV3 | Self::DeepSeekV31)
    }

    /// The format that a chat template asks for.
    pub fn detect(template: &str) -> Option<Self> {
        let matches = |signs: &[&str]| signs.iter().all(|sign| template.contains(sign));
        Self::SIGNS.iter().find(|(signs, _)| matches(signs)).map(|&(_, format)| format)
    }
}

impl ReasoningFormat {
    /// vLLM's names, and those of the plugins for it that model cards name.
    const NAMES: &[(&str, Self)] = &[
        ("deepseek_r1", Self::Think),
        ("qwen3", Self::Think),
        ("deepseek_v3", Self::Think),
        ("kimi_k2", Self::Think),
        ("glm45", Self::Think),
        ("glm47", Self::Think),
        ("minimax_m2", Self::Think),
        ("minimax_m2_append_think", Self::Think),
        ("nemotron_v3", Self::Think),
        ("nano_v3", Self::Think),
        ("super_v3", Self::Think),
        ("mistral", Self::Mistral),
        ("granite", Self::Granite),
        ("gemma4", Self::Gemma4),
        ("openai_gptoss", Self::Harmony),
    ];

    /// All whose markers are a part of an answer's text.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.iter().map(|&(_, format)| format).filter(|&it| it != Self::Harmony)
    }

    /// What comes before the reasoning, and what after.
    pub fn markers(self) -> [&'static str; 2] {
        match self {
            Self::Think => ["<think>", "</think>"],
            Self::Mistral => ["[THINK]", "[/THINK]"],
            Self::Granite => ["Here is my thought process:", "Here is my response:"],
            Self::Gemma4 => ["<|channel>", "<channel|>"],
            Self::Harmony => ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"],
        }
    }

    /// What follows the opening marker and is no part of the reasoning.
    pub(crate) fn label(self) -> &'static str {
        if self == Self::Gemma4 { "thought\n" } else { "" }
    }

    /// Whether the markers count in the middle of an answer too. Elsewhere they may be quoted.
    pub(crate) fn may_recur(self) -> bool {
        self == Self::Gemma4
    }

    /// Whether the answer to a prompt that ends so starts as reasoning.
    pub fn is_opened_by(self, prompt_end: &str) -> bool {
        let end = prompt_end.trim_end();
        end.strip_suffix(self.label().trim_end()).unwrap_or(end).ends_with(self.markers()[0])
    }

    pub(crate) fn detect(template: &str) -> Option<Self> {
        Self::all().find(|format| format.markers().iter().any(|marker| template.contains(marker)))
    }
}

fn by_name<F: Copy>(names: &[(&'static str, F)], name: &str) -> Result<F, UnknownFormat> {
    let known = || names.iter().map(|&(name, _)| name).collect();
    let found = names.iter().find(|(known, _)| *known == name);
    found
        .map(|&(_, format)| format)
        .ok_or_else(|| UnknownFormat { name: name.into(), known: known() })
}

fn name_of<F: PartialEq>(names: &[(&'static str, F)], format: &F) -> &'static str {
    names.iter().find(|(_, named)| named == format).expect("every format has a name").0
}

impl FromStr for ToolFormat {
    type Err = UnknownFormat;

    fn from_str(name: &str) -> Result<Self, UnknownFormat> {
        by_name(Self::NAMES, name)
    }
}

impl FromStr for ReasoningFormat {
    type Err = UnknownFormat;

    fn from_str(name: &str) -> Result<Self, UnknownFormat> {
        by_name(Self::NAMES, name)
    }
}

impl fmt::Display for ToolFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(name_of(Self::NAMES, self))
    }
}

impl fmt::Display for ReasoningFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(name_of(Self::NAMES, self))
    }
}
