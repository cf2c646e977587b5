//! gpt-oss's chat format, against what `make_harmony_reference.py` recorded from `openai-harmony`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use baton_text::{
    CUSTOM_TEMPLATE_FILE, Chat, ChatError, Detokenizer, Ending, Message, Part, Parts, Piece,
    REASONING_FORMAT_FILE, ReasoningEffort, ReasoningFormat, ResponseFormat, Splitter,
    TOOL_FORMAT_FILE, TRUST_FILE, Thinking, Tokenizer, ToolCall, ToolChoice, ToolFormat, Tools,
    VARIABLES_FILE,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::reference::{load, one_turn};

static REFERENCE: LazyLock<Reference> =
    LazyLock::new(|| serde_json::from_str(include_str!("../harmony.json")).unwrap());
static GPT_OSS: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(gpt_oss(&[])));

const GPT_OSS_CONFIG: (&str, &str) = ("config.json", r#"{"model_type": "gpt_oss"}"#);
const TEMPLATE: &str = "{% for m in messages %}<|start|>{{ m.role }}<|channel|>final<|message|>\
                        {{ m.content }}<|end|>{% endfor %}<|start|>assistant";
const NEXT: &str = "<|end|><|start|>assistant";

#[derive(Deserialize)]
struct Reference {
    tokenizer: Value,
    tools: Vec<Value>,
    chats: BTreeMap<String, RecordedChat>,
    answers: Vec<RecordedAnswer>,
}

#[derive(Deserialize)]
struct RecordedChat {
    messages: Vec<Value>,
    #[serde(default)]
    tools: Vec<Value>,
    #[serde(default)]
    variables: Map<String, Value>,
    prompt: String,
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct RecordedAnswer {
    tokens: Vec<u32>,
    messages: Vec<Value>,
}

/// With more `files`, which may replace its own.
fn gpt_oss(files: &[(&str, &str)]) -> Tokenizer {
    let tokenizer = REFERENCE.tokenizer.to_string();
    let own = [("tokenizer.json", &*tokenizer), ("chat_template.jinja", TEMPLATE), GPT_OSS_CONFIG];
    let file = |name: &str| files.iter().chain(&own).find(|it| it.0 == name);
    Tokenizer::from_files(|name| file(name).map(|it| it.1.as_bytes())).unwrap()
}

fn on_august_5_2025(hour: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_754_352_000 + hour * 3600)
}

fn render(chat: &Chat) -> Result<String, ChatError> {
    GPT_OSS.render_chat(chat, on_august_5_2025(0))
}

fn field(json: &Value, key: &str) -> String {
    json[key].as_str().unwrap_or_default().to_owned()
}

impl RecordedChat {
    fn chat(&self) -> Chat {
        let call = |it| {
            let [id, name, arguments] = ["id", "name", "arguments"].map(|key| field(it, key));
            ToolCall { id, name, arguments }
        };
        let variables = json!(self.variables).to_string().parse().unwrap();
        let mut chat = Chat { variables, ..Chat::default() };
        chat.tools = Tools::new(self.tools.clone(), ToolChoice::Auto, true).unwrap();
        for it in &self.messages {
            let calls = it["tool_calls"].as_array().into_iter().flatten().map(call);
            let parts = Parts::from_fields(field(it, "reasoning"), field(it, "content"), calls);
            let (role, tool_call_id) = (field(it, "role"), field(it, "tool_call_id"));
            chat.messages.push(Message { role, parts, tool_call_id, ..Message::default() });
        }
        chat
    }
}

#[test]
fn prompts_are_those_of_openai_harmony_to_the_token() {
    for (name, recorded) in &REFERENCE.chats {
        assert_eq!(render(&recorded.chat()).unwrap(), recorded.prompt, "{name}");
        let encoded = GPT_OSS.encode_chat(&recorded.chat(), on_august_5_2025(23), 9999).unwrap();
        assert_eq!(encoded.tokens, recorded.tokens, "{name}");
        assert_eq!(encoded.time, Some(on_august_5_2025(0)), "{name}");
    }
}

#[test]
fn a_server_that_trusts_its_callers_lets_them_write_markers() {
    let (recorded, tokenizer) =
        (&REFERENCE.chats["text that spells markers"], gpt_oss(&[(TRUST_FILE, "")]));
    let tokens = tokenizer.encode_chat(&recorded.chat(), on_august_5_2025(0), 9999).unwrap().tokens;
    assert_eq!(tokens, tokenizer.encode(&recorded.prompt, false).unwrap());
    assert_ne!(tokens, recorded.tokens);
}

#[test]
fn settings_reach_the_prompt() {
    #[track_caller]
    fn check(chat: Chat, level: &str, after_system_message: &str) {
        let prompt = render(&chat).unwrap();
        let (system, rest) = prompt.split_once("<|end|>").unwrap();
        assert!(system.contains(&format!("\n\nReasoning: {level}\n\n")), "{system}");
        assert_eq!(rest, after_system_message);
    }
    let with = |effort| Chat {
        thinking: Thinking { effort: Some(effort), ..Thinking::default() },
        ..one_turn()
    };
    let turn = format!("<|start|>user<|message|>the{NEXT}");
    check(with(ReasoningEffort::Max), "high", &turn);
    check(with(ReasoningEffort::Minimal), "low", &turn);
    check(
        with(ReasoningEffort::None),
        "low",
        &format!("{turn}<|channel|>analysis<|message|>{NEXT}"),
    );
    check(
        Chat { ending: Ending::Closed, ..one_turn() },
        "medium",
        "<|start|>user<|message|>the<|end|>",
    );

    let (name, description) = (Some("list".into()), Some("To buy".into()));
    let response_format =
        ResponseFormat { name, description, schema: Some(json!({"type": "array"})) };
    let section = "# Response Formats\n\n## list\n\n// To buy\n{\"type\":\"array\"}";
    let want = format!("<|start|>developer<|message|>{section}<|end|>{turn}");
    check(Chat { response_format: response_format.into(), ..one_turn() }, "medium", &want);

    let mut chat = Chat { ending: Ending::ContinueFinalMessage, ..one_turn() };
    let parts = Parts::from_fields("Hm".into(), "It is ".into(), []);
    chat.messages.push(Message { parts, ..Message::new("assistant", "") });
    let want =
        format!("{turn}<|channel|>analysis<|message|>Hm{NEXT}<|channel|>final<|message|>It is ");
    check(chat, "medium", &want);
}

#[test]
fn a_request_s_effort_goes_before_the_server_s() {
    let tokenizer = gpt_oss(&[(VARIABLES_FILE, r#"{"reasoning_effort": "high"}"#)]);
    for (effort, want) in
        [(None, "Reasoning: high"), (Some(ReasoningEffort::Low), "Reasoning: low")]
    {
        let chat = Chat { thinking: Thinking { effort, ..Thinking::default() }, ..one_turn() };
        assert!(tokenizer.render_chat(&chat, SystemTime::UNIX_EPOCH).unwrap().contains(want));
    }
}

#[test]
fn what_harmony_cannot_say_is_refused() {
    let variables = r#"{"reasoning_effort": "huge"}"#.parse().unwrap();
    for (chat, cause) in [
        (Chat::new(vec![]), "is empty"),
        (Chat::new(vec![Message::new("narrator", "a")]), "the role \"narrator\""),
        (Chat::new(vec![Message::new("tool", "a")]), "before any call"),
        (Chat { variables, ..one_turn() }, "reasoning_effort: unknown variant `huge`"),
    ] {
        let error = render(&chat).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn harmony_is_detected_from_the_model() {
    #[track_caller]
    fn check(tokenizer: Tokenizer, is_parsed: bool, prompt_start: &str) {
        assert_eq!(tokenizer.harmony().is_some(), is_parsed);
        assert_eq!(tokenizer.tool_format() == Some(ToolFormat::Harmony), is_parsed);
        assert_eq!(tokenizer.reasoning_format(), is_parsed.then_some(ReasoningFormat::Harmony));
        let prompt = tokenizer.render_chat(&one_turn(), SystemTime::UNIX_EPOCH).unwrap();
        assert!(prompt.starts_with(prompt_start), "{prompt}");
    }
    let plain = ("chat_template.jinja", "plain");
    let parsers = [(TOOL_FORMAT_FILE, "openai"), (REASONING_FORMAT_FILE, "openai_gptoss")];
    check(gpt_oss(&[]), true, "<|start|>system");
    check(gpt_oss(&parsers), true, "<|start|>system");
    check(gpt_oss(&[("chat_template.jinja", "{}")]), true, "<|start|>system");
    check(gpt_oss(&[(CUSTOM_TEMPLATE_FILE, "")]), true, "<|start|>user");
    check(gpt_oss(&[("config.json", r#"{"model_type": "llama"}"#)]), true, "<|start|>user");
    check(gpt_oss(&[plain]), false, "plain");
    check(gpt_oss(&[plain, parsers[0]]), true, "plain");
    let files = [GPT_OSS_CONFIG, plain, parsers[0], parsers[1]].map(|(name, it)| (name, it.into()));
    check(load("word_level", &files).unwrap(), false, "plain");
}

#[test]
fn an_answer_ends_at_return_and_call_but_not_at_end() {
    let mut tokens = vec![199_999, 200_007];
    GPT_OSS.harmony().unwrap().correct_eos_tokens(&mut tokens);
    assert_eq!(tokens, [199_999, 200_002, 200_012]);
}

fn tools(choice: ToolChoice, is_parallel: bool) -> Tools {
    Tools::new(REFERENCE.tools.clone(), choice, is_parallel).unwrap()
}

fn encode(text: &str) -> Vec<u32> {
    GPT_OSS.encode(text, false).unwrap()
}

/// The parts of an answer, and whether it ends in complete calls. One that has no stop token is cut off.
fn parse(prompt: &str, answer: &[u32], tools: &Tools) -> (Vec<Part>, bool) {
    let mut splitter = Splitter::for_harmony(&GPT_OSS, tools, &encode(prompt)).unwrap();
    let mut detokenizer = Detokenizer::new(GPT_OSS.clone(), &[], true).showing(splitter.markers());
    let mut parts = Parts::default();
    let sink = &mut |piece: Piece<'_>| match piece {
        Piece::Text(text) => parts.push(Part::Text(text.into())),
        Piece::Reasoning(text) => parts.push(Part::Reasoning(text.into())),
        Piece::Call(name) => parts.push(call(name, "")),
        Piece::Arguments(json) => parts.last_call_mut().unwrap().arguments += json,
    };
    for (index, &token) in answer.iter().enumerate() {
        let mut text = String::new();
        detokenizer.push(token, &mut text);
        splitter.remove_header(token, &mut text, sink);
        if index + 1 == answer.len() {
            splitter.end_header(true, &mut text, sink);
        }
        splitter.push(&text, sink);
    }
    let has_calls = splitter.finish(false, sink);
    (parts.to_vec(), has_calls)
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

fn reasoning(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn call(name: &str, arguments: &str) -> Part {
    Part::Call(ToolCall { id: String::new(), name: name.into(), arguments: arguments.into() })
}

#[track_caller]
fn check(answer: &str, want: &[Part], has_calls: bool) {
    let tools = tools(ToolChoice::Auto, true);
    assert_eq!(parse(NEXT, &encode(answer), &tools), (want.to_vec(), has_calls));
    assert_eq!(parse(NEXT, &in_bytes(&encode(answer)), &tools), (want.to_vec(), has_calls));
}

/// The same answer with a token for each byte of its text.
fn in_bytes(answer: &[u32]) -> Vec<u32> {
    let of_byte = |&byte: &u8| (0..256).find(|&id| GPT_OSS.token_bytes(id) == [byte]).unwrap();
    let spell = |&id: &u32| match GPT_OSS.is_special(id) {
        true => vec![id],
        false => GPT_OSS.token_bytes(id).iter().map(of_byte).collect(),
    };
    answer.iter().flat_map(spell).collect()
}

#[test]
fn answers_have_the_messages_that_openai_harmony_finds() {
    for RecordedAnswer { tokens, messages } in &REFERENCE.answers {
        let mut want = Parts::default();
        for message in messages {
            let content = field(message, "text");
            want.push_block(match field(message, "recipient").strip_prefix("functions.") {
                Some(name) => call(name, &content),
                None if message["channel"] == "analysis" => reasoning(&content),
                None => text(&content),
            });
        }
        let want = (want.to_vec(), want.calls().next().is_some());
        for tokens in [tokens, &in_bytes(tokens)] {
            assert_eq!(parse(NEXT, tokens, &tools(ToolChoice::Auto, true)), want);
        }
    }
}

#[test]
fn malformed_messages_lose_nothing() {
    let thought = "<|channel|>analysis<|message|>Hm";
    for (answer, want) in [
        (" No header at all.<|return|>".into(), vec![text(" No header at all.")]),
        ("to be<|return|>".into(), vec![text("to be")]),
        ("a<|channel|>final<|message|>b".into(), vec![text("a\nb")]),
        ("<|message|>No channel".into(), vec![text("No channel")]),
        ("<|channel|>final I am  sorry.<|return|>".into(), vec![text("I am  sorry.")]),
        ("<|channel|>finalYes<|return|>".into(), vec![text("Yes")]),
        ("<|channel|>final Yes".into(), vec![text("Yes")]),
        ("<|channel|>answer<|message|>a<|message|>b<|constrain|>c".into(), vec![text("abc")]),
        ("<|channel|>analysis?<|message|>Hm<|return|>".into(), vec![reasoning("Hm")]),
        (
            format!("{thought}<|end|>\n<|channel|>final<|message|>a"),
            vec![reasoning("Hm"), text("a")],
        ),
        (format!("{thought}<|channel|>final<|message|>a"), vec![reasoning("Hm"), text("a")]),
        (
            format!("{thought}<|start|>assistant<|start|>assistant a"),
            vec![reasoning("Hm"), text(" a")],
        ),
        (format!("{thought}<|end|>Plain<|return|>"), vec![reasoning("Hm"), text("Plain")]),
        ("<|channel|>commentary to=assistant<|message|>a".into(), vec![text("a")]),
        (
            "<|channel|>analysis to=python code<|message|>1<|call|>".into(),
            vec![reasoning("to=python 1")],
        ),
        (
            " to=functions.g<|channel|>commentary<|message|>{}<|call|>".into(),
            vec![text("to=functions.g {}")],
        ),
    ] {
        check(&answer, &want, false);
    }
    let long = "é".repeat(999);
    check(&format!("<|channel|>final{long}"), &[text(&long)], false);
}

#[test]
fn calls_are_found_behind_malformed_headers() {
    for answer in [
        "<|channel|>commentary to=weather<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.weather<|channel|>commentary json<|message|>{}<|call|>",
        "<|channel|>commentary json to=functions.weather<|message|>{}<|call|>",
        "<|channel|>commentary <|constrain|>json to=functions.weather<|message|>{}<|return|>",
        "<|channel|>commentary to=functions.weather <|constrain|>json{}<|call|>",
        "<|channel|>commentary to=functions.weather{}<|call|>",
        "<|channel|>commentary to=functions.weather<|message|><|call|>",
        "<|channel|>commentary to=functions.weather<|call|>",
    ] {
        check(answer, &[call("weather", "{}")], true);
    }
    let header = " to=functions.weather<|message|>";
    check(&format!("{header}{{\"a<|call|>"), &[call("weather", "{\"a")], false);
    check(header, &[call("weather", "")], false);
}

#[test]
fn an_answer_that_is_cut_off_shows_no_header() {
    let header = "<|start|>assistant<|channel|>commentary to=functions.weather.now";
    let answer = in_bytes(&encode(&format!("<|channel|>analysis<|message|>Hm<|end|>{header}")));
    for end in "analysisHm".len() + 2..=answer.len() {
        let got = parse(NEXT, &answer[..end], &tools(ToolChoice::Auto, true));
        assert_eq!(got, (vec![reasoning("Hm")], false), "{end}");
    }
}

#[test]
fn calls_that_the_request_forbids_stay_text() {
    let one = " to=functions.weather<|message|>{}";
    let (answer, as_text) =
        (encode(&format!("{one}{NEXT}{one}<|call|>")), "to=functions.weather {}");
    let weather = || call("weather", "{}");
    for (tools, want) in [
        (tools(ToolChoice::Auto, true), vec![weather(), weather()]),
        (tools(ToolChoice::Auto, false), vec![weather(), text(as_text)]),
        (tools(ToolChoice::None, true), vec![text(&[as_text; 2].join("\n"))]),
    ] {
        assert_eq!(parse(NEXT, &answer, &tools).0, want);
    }
}

#[test]
fn an_answer_continues_the_message_that_its_prompt_leaves_open() {
    for (prompt_end, answer, want) in [
        ("<|channel|>final<|message|>It is", " to=a", text(" to=a")),
        ("<|channel|>analysis<|message|>It is", " so", reasoning(" so")),
        ("<|channel|>analysis", "<|message|>so", reasoning("so")),
        ("<|channel|>analysis<|message|>a<|end|>", "<|start|>assistant<|message|>b", text("b")),
    ] {
        let got = parse(&format!("{NEXT}{prompt_end}"), &encode(answer), &Tools::default());
        assert_eq!(got.0, [want]);
    }
}

#[test]
fn half_a_character_stays_in_its_message() {
    let half = &in_bytes(&encode("é"))[..1];
    let answer =
        [&encode("<|channel|>analysis<|message|>"), half, &encode(NEXT), &encode("<|message|>a")];
    assert_eq!(
        parse(NEXT, &answer.concat(), &Tools::default()).0,
        [reasoning("\u{fffd}"), text("a")]
    );
}

const WORDS: &[&str] = &[
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "assistant",
    "analysis",
    "final",
    "json",
    " to=functions.weather",
    " ",
    "{}",
    "Zürich",
    "<|message|>#",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Each `#` directly follows a `<|message|>`, so it is content whatever came before.
    #[test]
    fn any_answer_keeps_its_content_however_it_is_cut_into_tokens(
        words in prop::collection::vec(prop::sample::select(WORDS), 0..16),
    ) {
        let (answer, tools) = (words.concat() + "<|return|>", tools(ToolChoice::Auto, true));
        let got = parse(NEXT, &encode(&answer), &tools);
        prop_assert_eq!(format!("{got:?}").matches('#').count(), answer.matches('#').count());
        prop_assert_eq!(got, parse(NEXT, &in_bytes(&encode(&answer)), &tools));
    }
}
