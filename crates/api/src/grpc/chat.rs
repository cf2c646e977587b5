//! Between `baton.v1.Chat` and the conversation that a template is given.

use baton_gateway::Error;
use baton_proto::inbound::aside;
use baton_proto::v1;
use baton_proto::v1::chat::{ToolChoice as WireChoice, ToolMode};
use baton_proto::v1::image::Source;
use baton_text::{
    Chat, Ending, Function, Image, Message, Parts, ReasoningEffort, Thinking, ToolCall, ToolChoice,
    Tools,
};
use serde_json::Value;

use crate::images;
use crate::json::Values;
use crate::rpc::given;

pub fn chat(wire: v1::Chat) -> Result<Chat, Error> {
    aside(prost::Message::encoded_len(&wire), || convert(wire))
}

fn convert(wire: v1::Chat) -> Result<Chat, Error> {
    let messages: Vec<_> = wire.messages.into_iter().map(message).collect::<Result<_, _>>()?;
    let mut values = Values::default();
    values.add_arguments(&messages)?;
    values.add(&wire.chat_template_kwargs)?;
    wire.tools.iter().try_for_each(|tool| values.add(&tool.parameters))?;
    let is_parallel = wire.parallel_tool_calls.unwrap_or(true);
    let functions = wire.tools.iter().map(function);
    let tools = Tools::from_functions(functions, tool_choice(wire.tool_choice)?, is_parallel);
    let ending = Ending::from_options(wire.add_generation_prompt, wire.continue_final_message);
    let effort = given(wire.reasoning_effort).map(effort).transpose()?;
    let variables = given(wire.chat_template_kwargs).map(|json| json.parse()).transpose();
    let variables = variables.map_err(|error| Error::invalid("chat_template_kwargs", error))?;
    Ok(Chat {
        response_format: Default::default(),
        messages,
        ending: ending.map_err(|error| Error::invalid("continue_final_message", error))?,
        tools: tools.map_err(|error| Error::invalid(error.field(), error))?,
        thinking: Thinking { enabled: None, effort, token_budget: wire.thinking_token_budget },
        variables: variables.unwrap_or_default(),
    })
}

fn effort(name: String) -> Result<ReasoningEffort, Error> {
    serde_json::from_value(name.into())
        .map_err(|error| Error::invalid("reasoning_effort", format!("reasoning_effort: {error}")))
}

fn function(tool: &v1::Tool) -> Function<'_> {
    let [description, parameters] =
        [&tool.description, &tool.parameters].map(|it| (!it.is_empty()).then_some(&**it));
    Function { name: &tool.name, description, parameters, strict: tool.strict }
}

fn tool_choice(wire: Option<WireChoice>) -> Result<ToolChoice, Error> {
    let mode = match wire {
        None => return Ok(ToolChoice::Auto),
        Some(WireChoice::ToolName(name)) => return Ok(ToolChoice::Named(name)),
        Some(WireChoice::ToolMode(mode)) => mode,
    };
    match ToolMode::try_from(mode) {
        Ok(ToolMode::Unspecified | ToolMode::Auto) => Ok(ToolChoice::Auto),
        Ok(ToolMode::None) => Ok(ToolChoice::None),
        Ok(ToolMode::Required) => Ok(ToolChoice::Required),
        Err(_) => Err(Error::invalid("tool_mode", format!("tool_mode has no value {mode}"))),
    }
}

fn message(wire: v1::ChatMessage) -> Result<Message, Error> {
    let v1::ChatMessage { role, content, name, reasoning, tool_calls, tool_call_id, images } = wire;
    let images: Vec<_> = images.into_iter().map(image).collect::<Result<_, _>>()?;
    if !images.is_empty() && !matches!(role.as_str(), "user" | "tool") {
        let message = "only a message with the role \"user\" or \"tool\" may have images";
        return Err(Error::invalid("images", message));
    }
    let offsets = || images.iter().map(|image| image.text_offset);
    if !offsets().is_sorted() || !offsets().all(|offset| content.is_char_boundary(offset)) {
        let message = "the content_offset of each image must lie between two characters of its \
                       message's content or at an end, and not before that of the image before it";
        return Err(Error::invalid("content_offset", message));
    }
    let call = |v1::ToolCall { id, name, arguments, .. }| ToolCall { id, name, arguments };
    let parts = Parts::from_fields(reasoning, content, tool_calls.into_iter().map(call));
    let extra = given(name).map(|name| ("name".to_owned(), name.into())).into_iter().collect();
    Ok(Message { role, parts, images, tool_call_id, extra })
}

fn image(wire: v1::Image) -> Result<Image, Error> {
    let image = match wire.source {
        Some(Source::File(file)) => Image { file: Some(file.into()), ..Image::default() },
        Some(Source::Url(url)) => images::from_url(&url)
            .map_err(|error| Error::invalid("images", format!("an image's url {error}")))?,
        None => return Err(Error::invalid("images", "each image needs a file or a url")),
    };
    Ok(Image { text_offset: wire.content_offset as usize, ..image })
}

fn wire_image(Image { text_offset, url, file }: Image) -> v1::Image {
    let source = url.map(Source::Url).or_else(|| file.map(|file| Source::File(file.to_vec())));
    v1::Image { source, content_offset: text_offset as u32 }
}

pub fn wire_message(message: Message) -> v1::ChatMessage {
    let Message { role, parts, images, tool_call_id, extra } = message;
    let images = images.into_iter().map(wire_image).collect();
    let call =
        |(ToolCall { id, name, arguments }, index)| v1::ToolCall { index, id, name, arguments };
    let (content, reasoning) = (parts.text(), parts.reasoning());
    let tool_calls = parts.calls().cloned().zip(0..).map(call).collect();
    let name = extra.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
    v1::ChatMessage { role, content, name, reasoning, tool_calls, tool_call_id, images }
}
