//! Jinja for what DeepSeek's and Kimi's folders leave to the server.
//!
//! It is template source, and not message text, so the markers in it become control tokens. The
//! descriptions of tools have the layout and markers that the models saw in training.

use crate::ToolFormat;
use crate::markup::{DEEPSEEK, FENCE, Section};

/// DeepSeek V3.2 has a Python program in place of a template.
pub(crate) const DEEPSEEK_V32: &str = include_str!("deepseek_v32.jinja");

/// Adds the tools to the first system message. It prints nothing.
const DEEPSEEK_TOOLS: &str = include_str!("deepseek_tools.jinja");

/// These templates know `enable_thinking` as `thinking`.
const THINKING: &str = "{% if thinking is not defined and enable_thinking is defined %}\
                        {% set thinking = enable_thinking %}{% endif %}";

/// What goes before a template of `format`.
pub(crate) fn prelude(format: Option<ToolFormat>, describes_tools: bool) -> String {
    let thinking = matches!(format, Some(ToolFormat::DeepSeekV31 | ToolFormat::KimiK2));
    let thinking = if thinking { THINKING } else { "" };
    if !describes_tools {
        return thinking.to_owned();
    }
    let Section { separator, .. } = DEEPSEEK;
    let call = match format {
        Some(ToolFormat::DeepSeekV3) => {
            format!("function{separator}tool_call_name\n{FENCE}json\ntool_call_arguments\n{FENCE}")
        }
        _ => format!("tool_call_name{separator}tool_call_arguments"),
    };
    format!("{}{thinking}", DEEPSEEK_TOOLS.trim_end().replace("$CALL", &call))
}
