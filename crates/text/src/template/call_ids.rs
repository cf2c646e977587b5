//! Gives earlier calls the ids that Kimi writes itself. It follows what it sees in a prompt, and
//! the name of the tool that it calls is a part of the id.

use std::collections::HashMap;
use std::mem;

use crate::Message;

/// `messages` with `functions.NAME:N` for the id of the conversation's call N and of its result.
pub(super) fn renumbered(messages: &[Message]) -> Vec<Message> {
    let (mut new_ids, mut count) = (HashMap::new(), 0);
    let mut messages = messages.to_vec();
    for message in &mut messages {
        if let Some(id) = new_ids.get(&message.tool_call_id) {
            message.tool_call_id.clone_from(id);
        }
        message.parts = mem::take(&mut message.parts).map_calls(|mut call| {
            let id = format!("functions.{}:{count}", call.name);
            new_ids.insert(mem::replace(&mut call.id, id.clone()), id);
            count += 1;
            call
        });
    }
    messages
}
