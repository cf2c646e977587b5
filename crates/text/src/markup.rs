//! The strings that each format of tool calls is marked with.

use crate::ToolFormat;

pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const MISTRAL_MARKERS: &[&str] = &["[CALL_ID]", "[ARGS]"];
pub(crate) const GEMMA_START: &str = "call:";
/// Gemma's quotation mark, inside which nothing is escaped.
pub(crate) const RAW_QUOTE: &str = "<|\"|>";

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
            ToolFormat::Qwen3Coder => {
                Self { start: Some(FUNCTION), closers: &["</tool_call>", FUNCTION_END], ..tags }
            }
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
