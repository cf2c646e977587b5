//! Templates that switch reasoning on and off as those of the hybrid families do.

use std::time::SystemTime;

use baton_text::ReasoningEffort::{self, High, Low, Max, Medium, Minimal};
use baton_text::ToolFormat::{Hermes, Nemotron, Qwen3Coder};
use baton_text::{Chat, Message, Piece, ReasoningFormat, Splitter, Thinking, ToolFormat};

use crate::reference::with_template;

const TURNS: &str = "{% for m in messages %}{{ m.content }};{% endfor %}";
const XML: &str = "{# <tool_call><function=f><parameter=p></tool_call> #}";

/// Ends inside the reasoning, or after an empty one. Like Qwen3.8's, it knows only some efforts.
const QWEN3_5: &str = r"
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}
{%- elif reasoning_effort | default('xhigh') not in ('low', 'medium', 'xhigh') %}
    {{- raise_exception('unknown effort') }}
{%- else %}{{ reasoning_effort ~ '<think>\n' }}{% endif %}";
const QWEN3_NEXT_THINKING: &str = r"{# <tool_call></tool_call> #}{{ '<think>\n' }}";
const NEMOTRON_3: &str = r"{{ '<think></think>' if enable_thinking is false else '<think>\n' }}";
/// It knows no variable for reasoning, only a word in the messages.
const NEMOTRON_NANO_2: &str = r"{# <TOOLCALL> #}
{%- set state = namespace(is_off=false) %}
{%- for m in messages %}
    {%- set state.is_off = state.is_off or '/no_think' in m.content %}
    {{- m.content.replace('/no_think', '') }};
{%- endfor %}
{{- '<think></think>' if state.is_off else '<think>\n' }}";

fn chat(enabled: Option<bool>, effort: Option<ReasoningEffort>) -> Chat {
    let thinking = Thinking { enabled, effort, token_budget: None };
    Chat { thinking, ..Chat::new(vec![Message::new("user", "Hi")]) }
}

/// The answer must start as reasoning just if the prompt ends inside it.
#[track_caller]
fn check(template: &str, format: ToolFormat, chat: Chat, want: &str) {
    let tokenizer = with_template("byte_level", template);
    assert_eq!(tokenizer.tool_format(), Some(format));
    assert_eq!(tokenizer.reasoning_format(), Some(ReasoningFormat::Think));
    let prompt = tokenizer.render_chat(&chat, SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(prompt, want);
    let encoded = tokenizer.encode_chat(&chat, SystemTime::UNIX_EPOCH, 100).unwrap();
    assert_eq!(encoded.tokens, tokenizer.encode(want, false).unwrap());

    let mut splitter = Splitter::default().with_reasoning(ReasoningFormat::Think, &prompt);
    let mut pieces = Vec::new();
    splitter.push("a", &mut |piece| pieces.push(piece == Piece::Reasoning("a")));
    assert_eq!(pieces, [!want.contains("</think>")]);
}

#[test]
fn reasoning_is_on_and_off_and_the_parsers_are_detected() {
    let (unset, off) = (|| chat(None, None), || chat(Some(false), None));
    let qwen = [XML, TURNS, QWEN3_5].concat();
    check(&qwen, Qwen3Coder, unset(), "Hi;<think>\n");
    check(&qwen, Qwen3Coder, off(), "Hi;<think>\n\n</think>\n\n");
    check(&[TURNS, QWEN3_NEXT_THINKING].concat(), Hermes, off(), "Hi;<think>\n");
    let nemotron = [XML, TURNS, NEMOTRON_3].concat();
    check(&nemotron, Qwen3Coder, unset(), "Hi;<think>\n");
    check(&nemotron, Qwen3Coder, chat(None, Some(ReasoningEffort::None)), "Hi;<think></think>");
    check(NEMOTRON_NANO_2, Nemotron, chat(Some(true), None), "Hi;<think>\n");
    check(NEMOTRON_NANO_2, Nemotron, off(), "Hi;<think></think>");
    let variables = r#"{"enable_thinking": false}"#.parse().unwrap();
    check(NEMOTRON_NANO_2, Nemotron, Chat { variables, ..unset() }, "Hi;<think></think>");
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let qwen = [XML, TURNS, QWEN3_5].concat();
    for (wanted, given) in
        [(Minimal, "low"), (Low, "low"), (Medium, "medium"), (High, "xhigh"), (Max, "xhigh")]
    {
        check(&qwen, Qwen3Coder, chat(None, Some(wanted)), &format!("Hi;{given}<think>\n"));
    }
}

#[test]
fn parsers_have_the_names_that_model_cards_give() {
    for name in ["qwen3", "nemotron_v3", "nano_v3", "super_v3"] {
        assert_eq!(name.parse(), Ok(ReasoningFormat::Think));
    }
    assert_eq!("nemotron_json".parse(), Ok(Nemotron));
}
