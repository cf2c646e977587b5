//! The strings that each format of tool calls is marked with.

use crate::ToolFormat;

pub(crate) const MISTRAL_MARKERS: &[&str] = &["[CALL_ID]", "[ARGS]"];
pub(crate) const GEMMA_START: &str = "call:";
/// Gemma's quotation mark, inside which nothing is escaped.
pub(crate) const RAW_QUOTE: &str = "<|\"|>";

pub(crate) const FENCE: &str = "```";
/// One token, which is a part of each of DeepSeek V3.2's tags.
pub(crate) const DSML: &str = "｜DSML｜";

/// The markers of a format that has one section of calls, each a header and JSON.
pub(crate) struct Section {
    pub open: &'static str,
    pub call: &'static str,
    /// In the header, or at its end.
    pub separator: &'static str,
    pub call_end: &'static str,
    pub close: &'static str,
    /// Whether a header has the call's id, of which the name is a part.
    pub has_ids: bool,
}

pub(crate) const DEEPSEEK: Section = Section {
    open: "<｜tool▁calls▁begin｜>",
    call: "<｜tool▁call▁begin｜>",
    separator: "<｜tool▁sep｜>",
    call_end: "<｜tool▁call▁end｜>",
    close: "<｜tool▁calls▁end｜>",
    has_ids: false,
};

pub(crate) const KIMI: Section = Section {
    open: "<|tool_calls_section_begin|>",
    call: "<|tool_call_begin|>",
    separator: "<|tool_call_argument_begin|>",
    call_end: "<|tool_call_end|>",
    close: "<|tool_calls_section_end|>",
    has_ids: true,
};

/// The tags of a format that has an element for each parameter.
pub(crate) struct Elements {
    pub style: TagStyle,
    /// The tool's name follows.
    pub function: &'static str,
    pub function_end: &'static str,
    /// The key follows.
    pub parameter: &'static str,
    pub parameter_end: &'static str,
    /// Closes what announced the call.
    pub call_end: &'static str,
}

/// How a name or a key is written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TagStyle {
    /// `KEY>`, and the value stands on lines of its own.
    Plain,
    /// `"KEY">`, where other attributes may follow the key.
    Quoted,
    /// `KEY</arg_key><arg_value>`, and a name has no end of its own.
    Paired,
}

pub(crate) const QWEN: Elements = Elements {
    style: TagStyle::Plain,
    function: "<function=",
    function_end: "</function>",
    parameter: "<parameter=",
    parameter_end: "</parameter>",
    call_end: "</tool_call>",
};

pub(crate) const MINIMAX: Elements = Elements {
    style: TagStyle::Quoted,
    function: "<invoke name=",
    function_end: "</invoke>",
    parameter: "<parameter name=",
    parameter_end: "</parameter>",
    call_end: "</minimax:tool_call>",
};

pub(crate) const DEEPSEEK_V32: Elements = Elements {
    style: TagStyle::Quoted,
    function: "<｜DSML｜invoke name=",
    function_end: "</｜DSML｜invoke>",
    parameter: "<｜DSML｜parameter name=",
    parameter_end: "</｜DSML｜parameter>",
    call_end: "</｜DSML｜function_calls>",
};

pub(crate) const GLM: Elements = Elements {
    style: TagStyle::Paired,
    function: "<tool_call>",
    function_end: "</tool_call>",
    parameter: "<arg_key>",
    parameter_end: "</arg_value>",
    call_end: "</tool_call>",
};
pub(crate) const GLM_KEY_END: &str = "</arg_key>";
pub(crate) const GLM_VALUE: &str = "<arg_value>";

/// What a format puts around its calls.
#[derive(Clone, Copy)]
pub(crate) struct Markup {
    /// Each announces calls, anywhere in the text.
    pub openers: &'static [&'static str],
    /// May stand before a call, once calls are announced.
    pub joiners: &'static [&'static str],
    /// What a call begins with, if it is not JSON.
    pub start: Option<&'static str>,
    /// Tokens inside a call.
    pub inner: &'static [&'static str],
    /// May follow a call.
    pub closers: &'static [&'static str],
    /// Whether a call that opens the answer needs no announcement.
    pub may_start_bare: bool,
}

impl Markup {
    pub fn of(format: ToolFormat) -> Self {
        let tags = Self {
            openers: &["<tool_call>"],
            joiners: &[],
            start: None,
            inner: &[],
            closers: &["</tool_call>"],
            may_start_bare: false,
        };
        let list = Self { joiners: &["[", ","], closers: &["]"], ..tags };
        match format {
            // SmolLM2 puts a list between the tags.
            ToolFormat::Hermes => Self { closers: &["</tool_call>", "]"], ..list },
            ToolFormat::Qwen3Coder => Self {
                start: Some(QWEN.function),
                closers: &[QWEN.call_end, QWEN.function_end],
                ..tags
            },
            ToolFormat::Glm => {
                Self { inner: &[GLM.parameter, GLM_KEY_END, GLM_VALUE, GLM.parameter_end], ..tags }
            }
            ToolFormat::MiniMaxM2 => Self {
                openers: &["<minimax:tool_call>"],
                start: Some(MINIMAX.function),
                closers: &[MINIMAX.call_end, MINIMAX.function_end],
                ..tags
            },
            ToolFormat::DeepSeekV32 => Self {
                openers: &["<｜DSML｜function_calls>"],
                start: Some(DEEPSEEK_V32.function),
                inner: &[DSML],
                closers: &[DEEPSEEK_V32.call_end, DEEPSEEK_V32.function_end],
                ..tags
            },
            ToolFormat::DeepSeekV3 | ToolFormat::DeepSeekV31 => Self {
                openers: &[DEEPSEEK.open],
                start: Some(DEEPSEEK.call),
                inner: &[DEEPSEEK.call, DEEPSEEK.separator],
                closers: &[FENCE, DEEPSEEK.call_end, DEEPSEEK.close],
                ..tags
            },
            ToolFormat::KimiK2 => Self {
                openers: &[KIMI.open],
                start: Some(KIMI.call),
                inner: &[KIMI.call, KIMI.separator],
                closers: &[KIMI.call_end, KIMI.close],
                ..tags
            },
            ToolFormat::Nemotron => {
                Self { openers: &["<TOOLCALL>"], closers: &["</TOOLCALL>", "]"], ..list }
            }
            ToolFormat::Llama3 => {
                Self { openers: &["<|python_tag|>"], closers: &[";"], may_start_bare: true, ..tags }
            }
            ToolFormat::Mistral => {
                Self { openers: &["[TOOL_CALLS]"], inner: MISTRAL_MARKERS, ..list }
            }
            ToolFormat::Granite => {
                Self { openers: &["<|tool_call|>", "<tool_call>"], may_start_bare: true, ..list }
            }
            // Its calls are messages, and never a part of the text.
            ToolFormat::Harmony => Self { openers: &[], closers: &[], ..tags },
            ToolFormat::Gemma4 => Self {
                openers: &["<|tool_call>"],
                joiners: &[],
                start: Some(GEMMA_START),
                inner: &[RAW_QUOTE],
                closers: &["<tool_call|>"],
                may_start_bare: true,
            },
        }
    }
}

/// The strings that mark a call in `format`.
pub(crate) fn call_markers(format: ToolFormat) -> impl Iterator<Item = &'static str> {
    let Markup { openers, inner, closers, .. } = Markup::of(format);
    openers.iter().chain(inner).chain(closers).copied()
}
