//! A chat as the Harmony messages that gpt-oss reads.
//!
//! The Jinja template in its folder is not used. That one drops all but the first call of a turn,
//! drops later instructions, and quotes a tool's result.

use std::collections::HashMap;
use std::time::SystemTime;

use minijinja::Value;
use minijinja::value::Serde;

use super::typescript::tools_section;
use super::{ASSISTANT, Channel, Harmony, JSON, Marker, NAMESPACE};
use crate::clock::Clock;
use crate::control::Occurrence;
use crate::{
    Chat, ChatError, Ending, Message, Part, ReasoningEffort, ResponseFormat, ToolCall, Variables,
};

const IDENTITY: &str = "You are ChatGPT, a large language model trained by OpenAI.";
const CHANNELS: &str = "# Valid channels: analysis, commentary, final. Channel must be included for \
                        every message.";
const CALL_CHANNEL: &str = "Calls to these tools must go to the commentary channel: 'functions'.";

pub(crate) struct Renderer {
    harmony: Harmony,
    /// It reads the variables that the model's template has.
    default_variables: Variables,
}

impl Renderer {
    pub fn new(harmony: Harmony, default_variables: Variables) -> Self {
        Self { harmony, default_variables }
    }

    pub fn render(&self, chat: &Chat, now: SystemTime) -> Result<Prompt, ChatError> {
        let last = chat.messages.last().ok_or(ChatError::NoMessages)?;
        let clock = Clock::new(now);
        let system = self.system_message(chat, &clock)?;
        let (harmony, time) = (self.harmony, clock.printed());
        let mut prompt = Prompt { harmony, text: String::new(), markers: Vec::new(), time };
        prompt.message("system", None, &system);
        let opening = chat.messages.iter().take_while(|it| it.is_instruction()).count();
        let (instructions, turns) = chat.messages.split_at(opening);
        let tools = Some(chat.tools.definitions()).filter(|it| !it.is_empty()).map(tools_section);
        let format = response_format_section(&chat.response_format);
        prompt.developer_message([instructions_section(instructions), tools, format]);
        prompt.turns(turns, chat.ending)?;
        match chat.ending {
            Ending::GenerationPrompt => {
                // The model always begins by reasoning, unless it seems to have done so.
                if self.variable(chat, "enable_thinking").is_some_and(|it| !it.is_true()) {
                    prompt.message(ASSISTANT, Some(Channel::Analysis), "");
                }
                prompt.write(Marker::Start, ASSISTANT);
            }
            Ending::ContinueFinalMessage if matches!(last.parts.last(), Some(Part::Call(_))) => {
                return Err(ChatError::CannotContinue);
            }
            Ending::ContinueFinalMessage => {
                let end = prompt.markers.pop().expect("there is a system message");
                prompt.text.truncate(end.range.start);
            }
            Ending::Closed => {}
        }
        Ok(prompt)
    }

    fn system_message(&self, chat: &Chat, clock: &Clock) -> Result<String, ChatError> {
        let identity = self.variable(chat, "model_identity").unwrap_or_else(|| IDENTITY.into());
        let date = clock.print("%Y-%m-%d").map_err(|error| ChatError::Failed(error.to_string()))?;
        let effort = self.reasoning_effort(chat)?.name();
        let mut text = format!(
            "{identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date}\n\nReasoning: {effort}\n\n\
             {CHANNELS}"
        );
        if !chat.tools.definitions().is_empty() {
            text.extend(["\n", CALL_CHANNEL]);
        }
        Ok(text)
    }

    /// The nearest of the three levels that the model knows.
    fn reasoning_effort(&self, chat: &Chat) -> Result<ReasoningEffort, ChatError> {
        use ReasoningEffort::{High, Low, Max, Medium, Minimal, Xhigh};
        let name = self.variable(chat, "reasoning_effort").map(|it| it.to_string());
        let asked = name.map(|it| serde_json::from_value(it.into())).transpose();
        match asked.map_err(|error| ChatError::Refused(format!("reasoning_effort: {error}")))? {
            Some(ReasoningEffort::None | Minimal | Low) => Ok(Low),
            Some(Medium) | None => Ok(Medium),
            Some(High | Xhigh | Max) => Ok(High),
        }
    }

    /// The value that a template would see.
    fn variable(&self, chat: &Chat, name: &str) -> Option<Value> {
        let of_thinking =
            || Some(Serde(chat.thinking.variables().find(|it| it.0 == name)?.1).into());
        let value = chat.variables.get(name).cloned().or_else(of_thinking);
        value.or_else(|| self.default_variables.get(name).cloned()).filter(|it| !it.is_none())
    }
}

pub(crate) struct Prompt {
    harmony: Harmony,
    pub text: String,
    /// The markers in `text`. Any other spelling of one is a caller's text.
    pub markers: Vec<Occurrence>,
    /// A time that gives the same date.
    pub time: Option<SystemTime>,
}

impl Prompt {
    fn developer_message(&mut self, sections: impl IntoIterator<Item = Option<String>>) {
        let sections: Vec<_> = sections.into_iter().flatten().collect();
        if !sections.is_empty() {
            self.message("developer", None, &sections.join("\n\n"));
        }
    }

    fn turns(&mut self, turns: &[Message], ending: Ending) -> Result<(), ChatError> {
        // Reasoning is kept until it has led to an answer, and one that is continued has not yet.
        let closed = turns.len().saturating_sub((ending == Ending::ContinueFinalMessage).into());
        let is_answer = |it: &Message| {
            let has_text = matches!(it.parts.last(), Some(Part::Text(_)));
            it.role == ASSISTANT && has_text && it.parts.calls().next().is_none()
        };
        let last_answer = turns[..closed].iter().rposition(is_answer);
        let mut calls = Calls::default();
        for (index, message) in turns.iter().enumerate() {
            match message.role.as_str() {
                "user" => self.message("user", None, &message.parts.text()),
                ASSISTANT => {
                    self.assistant_turn(message, last_answer.is_none_or(|last| last < index));
                    message.parts.calls().for_each(|call| calls.add(call));
                }
                "tool" => {
                    let author = format!("{NAMESPACE}{} to={ASSISTANT}", calls.name_for(message)?);
                    self.message(&author, Some(Channel::Commentary), &message.parts.text());
                }
                _ if message.is_instruction() => {
                    self.developer_message([instructions_section([message])])
                }
                role => {
                    return Err(ChatError::Refused(format!(
                        "the role {role:?} is not system, developer, user, assistant or tool"
                    )));
                }
            }
        }
        Ok(())
    }

    fn assistant_turn(&mut self, message: &Message, keeps_reasoning: bool) {
        let has_calls = message.parts.calls().next().is_some();
        let text_channel = if has_calls { Channel::Commentary } else { Channel::Final };
        let is_kept = |part: &&Part| keeps_reasoning || !matches!(part, Part::Reasoning(_));
        if message.parts.is_empty() {
            self.message(ASSISTANT, Some(Channel::Final), "");
        }
        for part in message.parts.iter().filter(is_kept) {
            match part {
                Part::Reasoning(text) => self.message(ASSISTANT, Some(Channel::Analysis), text),
                Part::Text(text) => self.message(ASSISTANT, Some(text_channel), text),
                Part::Call(call) => self.call(call),
            }
        }
    }

    fn call(&mut self, ToolCall { name, arguments, .. }: &ToolCall) {
        self.write(Marker::Start, &format!("{ASSISTANT} to={NAMESPACE}{name}"));
        self.write(Marker::Channel, &format!("{} ", Channel::Commentary.name()));
        self.write(Marker::Constrain, JSON);
        self.write(Marker::Message, if arguments.trim().is_empty() { "{}" } else { arguments });
        self.write(Marker::Call, "");
    }

    fn message(&mut self, author: &str, channel: Option<Channel>, content: &str) {
        self.write(Marker::Start, author);
        if let Some(channel) = channel {
            self.write(Marker::Channel, channel.name());
        }
        self.write(Marker::Message, content);
        self.write(Marker::End, "");
    }

    fn write(&mut self, marker: Marker, text: &str) {
        let range = self.text.len()..self.text.len() + marker.spelling().len();
        self.markers.push(Occurrence { id: self.harmony.token(marker), range });
        self.text.extend([marker.spelling(), text]);
    }
}

/// The calls so far. A result is written under the name of its tool.
#[derive(Default)]
struct Calls<'a> {
    names_by_id: HashMap<&'a str, &'a str>,
    latest_name: Option<&'a str>,
}

impl<'a> Calls<'a> {
    fn add(&mut self, call: &'a ToolCall) {
        self.names_by_id.insert(&call.id, &call.name);
        self.latest_name = Some(&call.name);
    }

    fn name_for(&self, result: &'a Message) -> Result<&'a str, ChatError> {
        let by_id = self.names_by_id.get(result.tool_call_id.as_str()).copied();
        let name = by_id.or_else(|| result.extra.get("name")?.as_str()).or(self.latest_name);
        name.ok_or_else(|| ChatError::Refused("a tool's result comes before any call".into()))
    }
}

fn instructions_section<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Option<String> {
    let texts = messages.into_iter().map(|it| it.parts.text()).filter(|it| !it.is_empty());
    let text = texts.collect::<Vec<_>>().join("\n\n");
    (!text.is_empty()).then(|| format!("# Instructions\n\n{text}"))
}

fn response_format_section(format: &ResponseFormat) -> Option<String> {
    let (name, schema) = (format.name.as_deref().unwrap_or("response"), format.schema.as_ref()?);
    let lines = format.description.iter().flat_map(|it| it.lines());
    let comment: String = lines.flat_map(|line| ["// ", line, "\n"]).collect();
    Some(format!("# Response Formats\n\n## {name}\n\n{comment}{schema}"))
}
