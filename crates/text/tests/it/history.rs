//! Conversations that a template cannot take as they are.

use std::time::SystemTime;

use baton_text::{Chat, ChatError, Ending, Message, Part, ToolCall, ToolChoice, Tools};

use crate::reference::with_template;

fn render(template: &str, chat: &Chat) -> String {
    with_template("word_level", template).render_chat(chat, SystemTime::UNIX_EPOCH).unwrap()
}

fn render_arguments(expression: &str, arguments: &str) -> String {
    let call = ToolCall { arguments: arguments.into(), ..ToolCall::default() };
    let message = Message { parts: Part::Call(call).into(), ..Message::new("assistant", "") };
    let template =
        format!("{{% set a = messages[0].tool_calls[0].function.arguments %}}{expression}");
    render(&template, &Chat::new(vec![message]))
}

#[test]
fn broken_arguments_become_an_object_for_a_template_that_needs_one() {
    let looping = "{% for key, value in a | items %}{{ key }}={{ value }};{% endfor %}";
    let refusing = "{{ raise_exception('no object') if a is not mapping }}{{ a | length }}";
    for (arguments, items) in [
        (r#"{"text": "Dear"#, "text=Dear;"),
        (r#"{"n": 1, "l": [1, {"s": "a\"#, "n=1;l=[1, {'s': 'a'}];"),
        (r#"{"n": 1, "#, "n=1;"),
        (r#""{\"n\": 1}""#, "n=1;"),
        ("{", ""),
        ("[1]", ""),
        ("null", ""),
        ("text", ""),
    ] {
        assert_eq!(render_arguments(looping, arguments), items);
        assert_eq!(render_arguments(refusing, arguments), items.matches(';').count().to_string());
    }
    assert_eq!(render_arguments("{{ a }}", r#"{"text": "Dear"#), r#"{"text": "Dear"#);
}

#[test]
fn integers_keep_their_digits() {
    for number in ["12345678901234567890123".to_owned(), format!("-{}", "9".repeat(400))] {
        let json = format!(r#"{{"s": "1 \" 2", "n": [{number}, -1, 2.5]}}"#);
        assert_eq!(render_arguments("{{ a | tojson }}", &json), json);
        let printed = render_arguments("{{ a.n[0] }} {{ a.n[0] | string }} {{ a.n }}", &json);
        assert_eq!(printed, format!("{number} {number} [{number}, -1, 2.5]"));
    }
    let list = r#"[{"type": "function", "function": {"name": "f", "parameters": {"maximum": 18446744073709551616}}}]"#;
    let tools = Tools::new(serde_json::from_str(list).unwrap(), ToolChoice::Auto, true).unwrap();
    let chat = Chat { tools: tools.with_source(list), ..Chat::new(vec![Message::default()]) };
    assert_eq!(render("{{ tools | tojson }}", &chat), list);
}

#[test]
fn each_instruction_reaches_the_prompt_once() {
    let turn = "{{ m.role[0] }}:{{ m.content }};";
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let is_late = "m.role == 'system' and not loop.first";
    let any = each(turn);
    let refusing = each(&format!("{{{{ raise_exception('late') if {is_late} }}}}{turn}"));
    let dropping = each(&format!("{{% if not ({is_late}) %}}{turn}{{% endif %}}"));
    for (roles, kept, joined) in [
        ("system developer user", "s:0;s:1;u:2;", "s:0\n\n1;u:2;"),
        ("system system user", "s:0;s:1;u:2;", "s:0\n\n1;u:2;"),
        ("system user developer user", "s:0;u:1;s:2;u:3;", "s:0\n\n2;u:1;u:3;"),
        ("user developer", "u:0;s:1;", "s:1;u:0;"),
        ("developer user", "s:0;u:1;", "s:0;u:1;"),
    ] {
        let messages =
            roles.split(' ').zip(0..).map(|(role, at)| Message::new(role, at.to_string()));
        let chat = Chat::new(messages.collect());
        assert_eq!(
            [&any, &refusing, &dropping].map(|it| render(it, &chat)),
            [kept, joined, joined]
        );
    }
}

#[test]
fn a_late_system_message_moves_only_if_the_template_refuses_it() {
    let roles = ["system", "user", "system", "user"].into_iter().zip(0..);
    let chat = Chat::new(roles.map(|(role, at)| Message::new(role, at.to_string())).collect());
    for (if_late, want) in [("{{ raise_exception('late') }}", "0\n\n2;1;3;"), ("", "0;1;3;")] {
        let template = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}?\
                        {% else %}{{ m.content }};{% endif %}{% endfor %}";
        assert_eq!(render(&template.replace('?', if_late), &chat), want);
    }
}

#[test]
fn a_continued_message_keeps_the_whitespace_that_its_template_would() {
    let messages = vec![Message::new("user", "a"), Message::new("assistant", "b ")];
    let chat = Chat { ending: Ending::ContinueFinalMessage, ..Chat::new(messages) };
    let each = |body: &str| format!("{{% for m in messages %}}{{{{ {body} }}}};{{% endfor %}}");
    assert_eq!(render(&each("m.content"), &chat), "a;b ");
    assert_eq!(render(&each("m.content | trim"), &chat), "a;b");
    let dropping = with_template("word_level", each("m.role"));
    assert_eq!(dropping.render_chat(&chat, SystemTime::UNIX_EPOCH), Err(ChatError::CannotContinue));
}
