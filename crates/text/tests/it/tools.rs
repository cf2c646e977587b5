//! Tools for templates that know none, or only one call in a turn.

use std::time::SystemTime;

use baton_text::{Chat, Function, Message, Parts, ToolCall, ToolChoice, ToolFormat, Tools};

use crate::reference::with_template;

const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
const DESCRIPTION: &str = r#"You can call these tools:
<tools>
{"name": "f", "description": "Fé", "parameters": {"maximum": 18446744073709551616}}
</tools>

To call tools, list their names and arguments as JSON, like this:
<tool_call>[{"name": "tool_name", "arguments": {"parameter": "value"}}]</tool_call>
If you need no tool, just answer."#;
const EXCHANGE: &str = r#"[assistant]So:
<tool_call>[{"name": "f", "arguments": {"n": 1}}, {"name": "f", "arguments": {"n": 2}}]</tool_call>[user]<tool_response>
two
</tool_response>
<tool_response>
one
</tool_response>
Thanks"#;

fn tools(choice: ToolChoice) -> Tools {
    let parameters = Some(r#"{"maximum":18446744073709551616}"#);
    let function = Function { name: "f", description: Some("Fé"), parameters, strict: true };
    Tools::from_functions([function], choice, true).unwrap()
}

/// Two calls, whose results come in the other order.
fn conversation() -> Vec<Message> {
    let call = |n| ToolCall {
        id: format!("id{n}"),
        name: "f".into(),
        arguments: format!("{{\"n\":{n}}}"),
    };
    let parts = Parts::from_fields(String::new(), "So:".into(), [call(1), call(2)]);
    let result = |id: &str, text| Message { tool_call_id: id.into(), ..Message::new("tool", text) };
    vec![
        Message::new("user", "Hi"),
        Message { parts, ..Message::new("assistant", "") },
        result("id2", "two"),
        result("id1", "one"),
        Message::new("user", "Thanks"),
    ]
}

#[track_caller]
fn check(template: &str, messages: Vec<Message>, tools: Tools, want: &str) {
    let chat = Chat { tools, ..Chat::new(messages) };
    let prompt = with_template("word_level", template).render_chat(&chat, SystemTime::UNIX_EPOCH);
    assert_eq!(prompt.unwrap(), want);
}

#[test]
fn a_template_that_knows_no_tools_gets_them_as_text() {
    let auto = || tools(ToolChoice::Auto);
    check(TURNS, conversation(), auto(), &format!("[system]{DESCRIPTION}[user]Hi{EXCHANGE}"));
    for uncallable in [tools(ToolChoice::None), Tools::default()] {
        check(TURNS, conversation(), uncallable, &format!("[user]Hi{EXCHANGE}"));
    }
    let instructed = vec![Message::new("developer", "Obey."), Message::new("user", "Hi")];
    check(TURNS, instructed, auto(), &format!("[system]Obey.\n\n{DESCRIPTION}[user]Hi"));
    let refusing =
        format!("{{{{ raise_exception('no') if messages[0].role == 'system' }}}}{TURNS}");
    check(&refusing, conversation(), auto(), &format!("[user]{DESCRIPTION}\n\nHi{EXCHANGE}"));
    check("{{ messages[0].content }}", conversation(), auto(), &format!("{DESCRIPTION}\n\nHi"));
}

#[test]
fn only_a_template_that_ignores_tools_gets_the_standard_format() {
    for (template, want) in [
        (TURNS, Some(ToolFormat::Hermes)),
        ("{{ messages[0].tools }}", Some(ToolFormat::Hermes)),
        ("{{ tools if messages[0].role == 'system' }}", None),
        ("{# [TOOL_CALLS] #}", Some(ToolFormat::Mistral)),
        ("{% if", None),
    ] {
        assert_eq!(with_template("word_level", template).tool_format(), want, "{template}");
    }
}

#[test]
fn a_template_that_takes_one_call_gets_a_turn_for_each() {
    let template = "{{ tools | length }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
                    {% if m.tool_calls %}{{ raise_exception('one') if m.tool_calls | length > 1 }}\
                    {{ m.tool_calls[0].id }}{% endif %}{% endfor %}";
    let want = "1[user]Hi[assistant]So:id1[tool]one[assistant]id2[tool]two[user]Thanks";
    check(template, conversation(), tools(ToolChoice::Auto), want);
}
