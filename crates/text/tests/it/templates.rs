use std::time::{Duration, SystemTime};

use baton_text::{Chat, ChatError, Message};
use serde_json::json;

use crate::reference::{BOS, REFERENCE, load, one_turn, render_one_turn, with_template};

fn render(template: &str, chat: &Chat) -> Result<String, ChatError> {
    let march_4_2025 = SystemTime::UNIX_EPOCH + Duration::from_secs(1_741_096_805);
    with_template("word_level", template).render_chat(chat, march_4_2025)
}

#[test]
fn templates_render_as_in_transformers() {
    let messages = REFERENCE.messages.iter().map(|message| Message {
        extra: message.extra.clone(),
        ..Message::new(&message.role, &message.content)
    });
    let variables = json!(REFERENCE.variables).to_string().parse().unwrap();
    let chat = Chat { variables, ..Chat::new(messages.collect()) };
    for (name, template) in &REFERENCE.templates {
        assert_eq!(render(&template.source, &chat).as_ref(), Ok(&template.prompt), "{name}");
    }
}

#[test]
fn a_template_prints_the_time_that_it_is_given() {
    for (format, want) in [
        ("%B %d, %Y", "March 04, 2025"),
        ("%d %b %Y", "04 Mar 2025"),
        ("%A %Y-%m-%d %H:%M:%S", "Tuesday 2025-03-04 14:00:05"),
        ("%-d/%-m/%y %I%p 100%%", "4/3/25 02PM 100%"),
    ] {
        let template = "{% if strftime_now is defined %}{{ strftime_now('?') }}{% endif %}";
        assert_eq!(render(&template.replace('?', format), &one_turn()).unwrap(), want);
    }
}

#[test]
fn a_chat_tells_the_time_that_gives_its_prompt_again() {
    let time = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    for (template, want) in [
        ("the", None),
        ("{{ strftime_now('%d %b %Y') }}", Some(86_400)),
        ("{{ strftime_now('%H:%M') }} {{ strftime_now('%d') }}", Some(90_005)),
    ] {
        let chat = with_template("byte_level", template).encode_chat(&one_turn(), time(90_005), 99);
        assert_eq!(chat.unwrap().time, want.map(time));
    }
}

#[test]
fn every_prompt_starts_with_exactly_one_bos() {
    for kind in REFERENCE.tokenizers.keys() {
        let tokenizer = with_template(kind, "{{ bos_token }}{{ messages[0].content }}");
        for ids in [
            tokenizer.encode_chat(&one_turn(), SystemTime::UNIX_EPOCH, 100).unwrap().tokens,
            tokenizer.encode("the", true).unwrap(),
            tokenizer.encode("<s>the", true).unwrap(),
            tokenizer.encode("<s>the", false).unwrap(),
        ] {
            assert!(ids[0] == BOS && !ids[1..].contains(&BOS), "{kind}: {ids:?}");
        }
        assert!(!tokenizer.encode("the", false).unwrap().contains(&BOS));
        assert_eq!(tokenizer.encode("<s><s>", true).unwrap(), [BOS, BOS], "the text's own stay");
    }
}

#[test]
fn tools_select_the_template_that_is_named_for_them() {
    let tokenizer = with_template(
        "word_level",
        json!([
            {"name": "rag", "template": "{% never compiled"},
            {"name": "tool_use", "template": "tools"},
            {"name": "default", "template": "plain"},
        ]),
    );
    let mut chat = one_turn();
    chat.variables = r#"{"tools": [{"name": "f"}]}"#.parse().unwrap();
    assert_eq!(render_one_turn(&tokenizer).unwrap(), "plain");
    assert_eq!(tokenizer.render_chat(&chat, SystemTime::UNIX_EPOCH).unwrap(), "tools");
}

#[test]
fn a_chat_that_cannot_be_rendered_says_why() {
    let refusal = |template| render(template, &one_turn()).unwrap_err();
    assert_eq!(
        refusal("{{ raise_exception('Roles must alternate') }}"),
        ChatError::Refused("Roles must alternate".into())
    );
    assert!(matches!(refusal("{{ messages[5].content.strip() }}"), ChatError::Failed(_)));
    assert!(matches!(refusal("{% if %}"), ChatError::BrokenTemplate(_)));
    assert_eq!(render("x", &Chat::new(Vec::new())), Err(ChatError::NoMessages));
    assert_eq!(render_one_turn(&load("word_level", &[]).unwrap()), Err(ChatError::NoTemplate));
}

#[test]
fn a_runaway_template_is_stopped_but_a_long_chat_is_not() {
    let runaway = "{% for a in range(9999) %}{% for b in range(9999) %}{{ 'x' * 99999 }}\
                   {% endfor %}{% endfor %}";
    assert_eq!(render(runaway, &one_turn()), Err(ChatError::TooMuchWork));

    let long = Chat::new(vec![Message::new("user", "x".repeat(400)); 10_000]);
    let prompt = render("{% for m in messages %}{{ m.role + m.content }}{% endfor %}", &long);
    assert_eq!(prompt.unwrap().len(), 4_040_000);
}
