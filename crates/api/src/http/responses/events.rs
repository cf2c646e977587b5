//! The events of a streamed response.

use serde::Serialize;
use serde_json::value::RawValue;

use super::items::{Content, Item};
use crate::http::send::{EventResult, named_event};

/// Numbers the events, and keeps them until they are sent.
pub struct Events {
    next_number: u64,
    /// `None` if the response is not streamed.
    unsent: Option<Vec<EventResult>>,
}

/// Where in the output an event belongs.
#[derive(Clone, Copy, Serialize)]
pub struct Place<'a> {
    pub item_id: &'a str,
    pub output_index: usize,
    /// A message or a reasoning item has one part, and a call has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Payload<'a> {
    Response {
        response: &'a RawValue,
    },
    Item {
        output_index: usize,
        item: &'a Item,
    },
    InItem {
        #[serde(flatten)]
        place: Place<'a>,
        #[serde(flatten)]
        news: News<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<&'a RawValue>,
    },
    /// OpenAI documents the fields at the top, but its SDKs raise only what is under `error`.
    Error {
        code: &'a str,
        message: &'a str,
        param: Option<&'a str>,
        error: &'a Failure,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum News<'a> {
    Part(&'a Content),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Input(&'a str),
}

/// Why a response broke off.
#[derive(Serialize)]
pub struct Failure {
    pub r#type: &'static str,
    pub code: &'static str,
    pub message: String,
}

impl Events {
    pub fn new(is_streamed: bool) -> Self {
        Self { next_number: 0, unsent: is_streamed.then(Vec::new) }
    }

    pub fn add(&mut self, r#type: &'static str, payload: Payload<'_>) {
        #[derive(Serialize)]
        struct Numbered<'a> {
            r#type: &'static str,
            sequence_number: u64,
            #[serde(flatten)]
            payload: Payload<'a>,
        }

        if let Some(unsent) = &mut self.unsent {
            let numbered = Numbered { r#type, sequence_number: self.next_number, payload };
            unsent.push(named_event(r#type, numbered));
            self.next_number += 1;
        }
    }

    pub fn add_in(&mut self, place: Place<'_>, r#type: &'static str, news: News<'_>) {
        self.add(r#type, Payload::InItem { place, news, logprobs: None });
    }

    pub fn take(&mut self) -> Vec<EventResult> {
        self.unsent.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
