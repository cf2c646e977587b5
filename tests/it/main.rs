//! `baton` as its users meet it.

mod adapters;
mod admin;
mod agents;
mod bad_input;
mod bench;
mod certificates;
mod changed_files;
mod chart;
mod clients;
mod cluster;
mod constraint_limits;
mod drafters;
mod failover;
mod families;
mod folders;
mod groups;
mod grpc;
mod handoff;
mod http;
mod images;
mod kserve;
mod latent;
mod launch_line;
mod lifecycle;
mod limits;
mod manual;
mod openai;
mod pooling;
mod released;
mod responses;
mod sampling;
mod scheduling;
mod security;
mod sessions;
mod shards;
mod speculation;
mod states;
mod structured;
mod telemetry;
mod tensors;
mod terminal_chat;
mod text;
mod tiers;
mod trainers;
mod uploads;

use baton_tests::merged;
use serde_json::{Value, json};

/// 14 tokens of the real checkpoint, and its next 12 greedy ones.
const COUNT: &str = "1, 2, 3, 4, 5,";
const COUNTED: &str = " 6, 7, 8, 9,";

/// A greedy completion of `COUNT`, with `more` fields.
fn count(more: Value) -> Value {
    merged(json!({"prompt": COUNT, "max_tokens": 12, "temperature": 0}), more)
}

/// A greedy chat of one turn, with `more` fields.
fn ask(content: impl Into<Value>, more: Value) -> Value {
    let messages = json!([{"role": "user", "content": content.into()}]);
    merged(json!({"messages": messages, "temperature": 0}), more)
}
