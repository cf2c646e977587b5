//! Requests with images, and the checks of them that run on every device.

use std::path::Path;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::image::Source;
use baton_proto::v1::{self, GenerateRequest};

use crate::groups::Device;
use crate::grpc::greedy;
use crate::handoff::{Counts, Pools, answer, seeded};

pub const QUESTION: &str = "What is in this picture?";

pub fn message(source: Source) -> v1::ChatMessage {
    let images = vec![v1::Image { source: Some(source), content_offset: 0 }];
    v1::ChatMessage { role: "user".into(), content: QUESTION.into(), images, ..Default::default() }
}

/// Asks for exactly `max_tokens` greedy tokens and their log-probabilities.
pub fn chat(messages: Vec<v1::ChatMessage>, max_tokens: u32) -> GenerateRequest {
    let input = Some(Input::Chat(v1::Chat { messages, ..Default::default() }));
    GenerateRequest { input, logprobs: Some(0), ..greedy("", max_tokens) }
}

/// A generation worker goes on from the pages of a prompt with an image as one worker would.
pub async fn check_hand_off(device: Device, model: &Path, flags: &str) {
    let pools = Pools::new(device, model, flags).await;
    let (solo, [gateway, _prefill, generation]) =
        tokio::join!(pools.solo(), pools.start("--kv-transport grpc"));
    let file = include_bytes!("../../crates/media/tests/files/plain.webp");
    let request = seeded(chat(vec![message(Source::File(file.into()))], 12));
    let before = Counts::of(&generation).await;
    assert_eq!(answer(&gateway, &request).await, answer(&solo, &request).await);
    let gained = before.gained(&generation).await;
    assert_eq!((gained.ok, gained.fallback), (1, 0));
    assert!(gained.grpc_bytes > 0 && gained.computed <= 17, "{gained:?}");
}
