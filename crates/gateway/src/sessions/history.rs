//! From a session's turns and a new request to the stateless request that they amount to.

use baton_sessions::stored::turn::Input;
use baton_sessions::stored::{self, ChatInput, TokenInput, Turn};
use baton_text::{Chat, Ending, Message};

use super::record;
use crate::{Error, Gateway, GenerateRequest, Prompt};

/// `request` with `history` in front of its prompt, and the record of what it adds.
pub async fn extend(
    gateway: &Gateway,
    history: &[Turn],
    mut request: GenerateRequest,
) -> Result<(GenerateRequest, Input), Error> {
    let (prompt, input) = match request.prompt {
        Prompt::Chat(Chat { ending: Ending::ContinueFinalMessage, .. }) => {
            let message = "a session keeps each answer as a message of its own, so it cannot continue \
                           one; send the whole chat without a session";
            return Err(Error::invalid("continue_final_message", message));
        }
        Prompt::Chat(chat) => {
            let added = chat.messages.iter().map(record::message).collect();
            let messages = [messages(history)?, chat.messages].concat();
            (Prompt::Chat(Chat { messages, ..chat }), Input::Chat(ChatInput { messages: added }))
        }
        plain => {
            let (mut tokens, tokenizer) = tokens(history)?;
            let model = gateway.model(request.model.as_deref(), tokenizer)?;
            let (text, plain) = match plain {
                Prompt::Text { text, add_special_tokens } => {
                    // A BOS belongs at the start of the history alone.
                    let add_special_tokens = add_special_tokens && history.is_empty();
                    (Some(text.clone()), Prompt::Text { text, add_special_tokens })
                }
                ids => (None, ids),
            };
            let ids = model.encode(plain).await?;
            tokens.extend(&ids);
            let tokenizer = model.card.tokenizer_fingerprint.clone();
            request.tokenizer_fingerprint = Some(tokenizer.clone());
            (Prompt::Tokens(tokens), Input::Tokens(TokenInput { ids, text, tokenizer }))
        }
    };
    Ok((GenerateRequest { prompt, ..request }, input))
}

fn messages(history: &[Turn]) -> Result<Vec<Message>, Error> {
    let mut messages = Vec::new();
    for turn in history {
        let (Some(Input::Chat(input)), Some(answer)) = (&turn.input, &turn.answer) else {
            return Err(other_kind("tokens", "text or tokens"));
        };
        for message in &input.messages {
            messages.push(record::restore_message(message)?);
        }
        messages.push(record::assistant_message(answer));
    }
    Ok(messages)
}

/// With the fingerprint of their tokenizer, if there are any.
pub fn tokens(history: &[Turn]) -> Result<(Vec<u32>, Option<&str>), Error> {
    let (mut tokens, mut tokenizer) = (Vec::new(), None);
    for turn in history {
        let (Some(Input::Tokens(input)), Some(answer)) = (&turn.input, &turn.answer) else {
            return Err(other_kind("chat messages", "chat"));
        };
        tokens.extend(input.ids.iter().chain(&answer.tokens));
        tokenizer = Some(input.tokenizer.as_str());
    }
    Ok((tokens, tokenizer))
}

fn other_kind(holds: &str, send: &str) -> Error {
    Error::invalid("input", format!("the session holds {holds}; send {send}, or reset it"))
}

/// Whether `prompt` is what the client sent for `turn`.
pub fn is_input_of(prompt: &Prompt, turn: &Turn) -> bool {
    match (prompt, &turn.input) {
        (Prompt::Text { text, .. }, Some(Input::Tokens(sent))) => sent.text.as_ref() == Some(text),
        (Prompt::Tokens(ids), Some(Input::Tokens(sent))) => sent.ids == *ids,
        (Prompt::Chat(chat), Some(Input::Chat(sent))) => {
            // What a URL gives may have changed since.
            let as_sent = |mut message: stored::Message| {
                message
                    .images
                    .iter_mut()
                    .filter(|it| it.url.is_some())
                    .for_each(|it| it.file.clear());
                message
            };
            let sent = sent.messages.iter().cloned().map(as_sent);
            chat.messages.iter().map(record::message).map(as_sent).eq(sent)
        }
        _ => false,
    }
}
