//! The grammar of an answer whose tool calls have to fit their schemas.
//!
//! Calls have the markup of the model's own format, so that it opens one as it was trained to. Their
//! arguments are JSON in every format, since a schema describes that. Wherever the parser of the text
//! would see a call begin, the grammar has to see it too.

use std::sync::Arc;

use baton_grammar::{ANY_TEXT, GrammarError, Marker, Schemas};
use baton_text::{ToolFormat, Tools};
use serde_json::json;

/// What an answer may be in place of calls.
pub enum Otherwise {
    Nothing,
    /// Any text, which may also come before calls.
    Text,
    /// What this grammar allows, whose first rule is `start`.
    Grammar(Arc<str>),
}

pub struct CallGrammar {
    format: ToolFormat,
    is_parallel: bool,
    otherwise: Otherwise,
    names: Vec<String>,
    argument_rules: String,
}

impl CallGrammar {
    pub fn new(
        format: ToolFormat,
        tools: &Tools,
        otherwise: Otherwise,
    ) -> Result<Self, GrammarError> {
        let (names, argument_rules) = argument_rules(tools)?;
        Ok(Self { format, is_parallel: tools.is_parallel(), otherwise, names, argument_rules })
    }

    /// `marker` says how the model writes a marker of its format.
    pub fn lark(&self, marker: impl Fn(&str) -> Marker) -> String {
        let mut writer = Writer { grammar: self, marker: &marker, rules: String::new(), count: 0 };
        let calls = writer.calls();
        let (rules, arguments) = (writer.rules, &self.argument_rules);
        let (or_else, more) = match &self.otherwise {
            Otherwise::Nothing => (String::new(), String::new()),
            Otherwise::Text => (format!(" | {ANY_TEXT}"), String::new()),
            Otherwise::Grammar(it) => (" | other".into(), it.replacen("start", "other", 1)),
        };
        format!("start: calls{or_else}\ncalls: {calls}\n{rules}{arguments}{more}")
    }
}

/// The names of the tools that may be called, and the rule `arguments_N` for each. Each schema has a
/// rule of its own, so a `$ref` keeps its root.
pub fn argument_rules(tools: &Tools) -> Result<(Vec<String>, String), GrammarError> {
    let (mut schemas, any_object) = (Schemas::default(), json!({"type": "object"}));
    let (mut names, mut rules) = (Vec::new(), String::new());
    for (index, tool) in tools.callable().filter(|_| tools.may_be_called()).enumerate() {
        let is_bound = tool.is_strict || tools.are_forced();
        let schema = if is_bound { tool.parameters } else { &any_object };
        rules += &format!("arguments_{index}: {}\n", schemas.arguments(schema, tool.is_strict)?);
        names.push(tool.name.to_owned());
    }
    Ok((names, rules))
}

/// Each method gives a Lark expression, and adds the rules that it refers to.
struct Writer<'a> {
    grammar: &'a CallGrammar,
    marker: &'a dyn Fn(&str) -> Marker,
    rules: String,
    count: usize,
}

/// All whitespace between the parts of a call is optional, since a schema's own may take its place.
const LINE: &str = r#""\n"?"#;
const SPACE: &str = r#"" "?"#;

/// What opens a section of calls and a call, and what closes a call and the section.
const DEEPSEEK: [&str; 4] = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
];
const KIMI: [&str; 4] = [
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
];

impl Writer<'_> {
    fn calls(&mut self) -> String {
        match self.grammar.format {
            ToolFormat::Hermes => {
                let (members, close) = (self.members("arguments"), self.marker("</tool_call>"));
                let call = format!(r#"{LINE} "{{" {members} {LINE} {close}"#);
                let more = self.more(&format!("{LINE} {} {call}", self.marker("<tool_call>")));
                let (first, list) = (self.first("<tool_call>"), self.rest_of_list());
                format!(r#"{first} ({call} {more} | {LINE} "[" "{{" {list} {LINE} {close})"#)
            }
            ToolFormat::Qwen3Coder => {
                let function = self.tools(|name| format!(r#""{name}>" {LINE}"#));
                let (open, close) = (self.marker("<tool_call>"), self.marker("</tool_call>"));
                let call = format!(r#"{function} {LINE} "</function>" ({LINE} {close})?"#);
                let more = self.more(&format!(r#"{LINE} {open} {LINE} "<function=" {call}"#));
                let (announced, alone) = (self.first("<tool_call>"), self.first("<function="));
                format!(r#"({announced} {LINE} "<function=" | {alone}) {call} {more}"#)
            }
            ToolFormat::Nemotron => {
                let (first, list) = (self.first("<TOOLCALL>"), self.rest_of_list());
                format!(r#"{first} "[" "{{" {list} {}"#, self.marker("</TOOLCALL>"))
            }
            ToolFormat::Llama3 => {
                let members = self.members("parameters");
                let more = self.more(&format!(r#"(";" {SPACE} | "\n") "{{" {members}"#));
                let (tag, bare) = (self.first("<|python_tag|>"), self.bare(r"\s*\{", r#""{""#));
                format!(r#"({tag} "{{" | {bare}) {members} {more}"#)
            }
            ToolFormat::Mistral => {
                let (list, separator) = (self.rest_of_list(), self.marker("[ARGS]"));
                let function = self.tools(|name| format!(r#""{name}" {separator}"#));
                let more = self.more(&format!("{} {function}", self.marker("[TOOL_CALLS]")));
                let first = self.first("[TOOL_CALLS]");
                format!(r#"{first} ({SPACE} "[" "{{" {list} | {function} {more})"#)
            }
            ToolFormat::Granite => {
                let (token, tag) = (self.first("<|tool_call|>"), self.first("<tool_call>"));
                let (bare, list) = (self.bare(r"[\s\[,]*\{", r#""[" "{""#), self.rest_of_list());
                format!(r#"(({token} | {tag}) {SPACE} "[" "{{" | {bare}) {list}"#)
            }
            ToolFormat::DeepSeekV3 => {
                let separator = self.marker("<｜tool▁sep｜>");
                let function = self.tools(|name| format!(r#""{name}" "\n" "```json" {LINE}"#));
                self.section(
                    DEEPSEEK,
                    &format!(r#""function" {separator} {function} {LINE} "```""#),
                )
            }
            ToolFormat::DeepSeekV31 => {
                let separator = self.marker("<｜tool▁sep｜>");
                let function = self.tools(|name| format!(r#""{name}" {separator}"#));
                self.section(DEEPSEEK, &function)
            }
            ToolFormat::KimiK2 => {
                let separator = self.marker("<|tool_call_argument_begin|>");
                // One lexeme, since another tool's name may go on with a colon.
                let id = |name: &str| {
                    let name = name.replace('.', r"\.").replace('/', r"\/");
                    format!(r"/functions\.{name}:[0-9]{{1,6}}/ {separator}")
                };
                let function = self.tools(id);
                self.section(KIMI, &function)
            }
            ToolFormat::Glm => {
                let function = self.tools(|name| format!(r#""{name}" {LINE}"#));
                let call = format!("{function} {LINE} {}", self.marker("</tool_call>"));
                let more = self.more(&format!("{LINE} {} {call}", self.marker("<tool_call>")));
                format!("{} {call} {more}", self.first("<tool_call>"))
            }
            ToolFormat::MiniMaxM2 => {
                let (first, calls) = (self.first("<minimax:tool_call>"), self.invocations(""));
                format!("{first} {calls} {}", self.marker("</minimax:tool_call>"))
            }
            // Only this part of a tag is a token of its own. Text before it ends with the bracket.
            ToolFormat::DeepSeekV32 => {
                let (dsml, first) = (self.marker("｜DSML｜"), self.first("｜DSML｜"));
                let follows_text = matches!(self.grammar.otherwise, Otherwise::Text);
                let (bracket, calls) =
                    (if follows_text { "" } else { r#""<""# }, self.invocations(&dsml));
                format!(
                    r#"{bracket} {first} "function_calls>" {calls} "<" "/" {dsml} "function_calls>""#
                )
            }
            ToolFormat::Harmony => {
                unreachable!("its calls are messages, with a grammar of their own")
            }
            ToolFormat::Gemma4 => {
                let function = self.tools(|name| format!(r#""{name}""#));
                let call = format!("{function} {}", self.marker("<tool_call|>"));
                let more = self.more(&format!(r#"{} "call:" {call}"#, self.marker("<|tool_call>")));
                let (first, bare) =
                    (self.first("<|tool_call>"), self.bare(r"\s*call:", r#""call:""#));
                let (object, members) = (self.bare(r"\s*\{", r#""{""#), self.members("arguments"));
                format!(r#"({first} "call:" | {bare}) {call} {more} | {object} {members}"#)
            }
        }
    }

    fn section(&mut self, markers: [&str; 4], inside: &str) -> String {
        let [_, open, close, end] = markers.map(|text| self.marker(text));
        let call = format!("{open} {inside} {close} {LINE}");
        format!("{} {LINE} {call} {} {end}", self.first(markers[0]), self.more(&call))
    }

    /// `invoke` elements, with `prefix` before that word in their tags.
    fn invocations(&mut self, prefix: &str) -> String {
        let function = self.tools(|name| format!(r#""{name}\">" {LINE}"#));
        let call = format!(
            r#""<" {prefix} "invoke name=\"" {function} {LINE} "<" "/" {prefix} "invoke>" {LINE}"#
        );
        format!("{LINE} {call} {}", self.more(&call))
    }

    fn marker(&self, text: &str) -> String {
        (self.marker)(text).expression()
    }

    /// The marker that opens the first call, after the text that may come before it.
    fn first(&mut self, text: &str) -> String {
        if !matches!(self.grammar.otherwise, Otherwise::Text) {
            return self.marker(text);
        }
        let name = self.new_name();
        self.rules += &(self.marker)(text).rule_after_text(&name);
        name
    }

    /// How a call begins that opens the answer without a marker. Where the answer may be any text,
    /// that is all that the parser takes for such a beginning, which `regex` matches.
    fn bare(&mut self, regex: &str, usual: &str) -> String {
        if !matches!(self.grammar.otherwise, Otherwise::Text) {
            return usual.to_owned();
        }
        let name = self.new_name();
        self.rules += &format!("{name}[lazy]: /{regex}/\n");
        name
    }

    fn more(&self, call: &str) -> String {
        if self.grammar.is_parallel { format!("({call})*") } else { String::new() }
    }

    /// Any tool's `head` and then its arguments. No name has a character that needs an escape.
    fn tools(&mut self, head: impl Fn(&str) -> String) -> String {
        let tool = |(index, name): (_, &String)| format!("{} arguments_{index}", head(name));
        let tools: Vec<_> = self.grammar.names.iter().enumerate().map(tool).collect();
        let name = self.new_name();
        self.rules += &format!("{name}: {}\n", tools.join(" | "));
        name
    }

    /// What follows the brace of a call that is a JSON object. Each of JSON's tokens is a lexeme, as
    /// in a schema: the lexer never goes back, and an answer that fits a schema may begin alike.
    fn members(&mut self, key: &str) -> String {
        let tool =
            self.tools(|name| format!(r#""\"{name}\"" "," {SPACE} "\"{key}\"" ":" {SPACE}"#));
        format!(r#""\"name\"" ":" {SPACE} {tool} "}}""#)
    }

    /// What follows the first brace in a JSON list of calls.
    fn rest_of_list(&mut self) -> String {
        let members = self.members("arguments");
        format!(r#"{members} {} "]""#, self.more(&format!(r#""," {SPACE} "{{" {members}"#)))
    }

    fn new_name(&mut self) -> String {
        self.count += 1;
        format!("call_{}", self.count)
    }
}
