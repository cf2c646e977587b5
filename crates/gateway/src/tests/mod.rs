//! The whole pipeline against a scripted worker.

mod answers;
mod batches;
mod failover;
mod failures;
mod reasoning;
mod requests;
mod startup;
mod suspects;
mod tenants;
mod tools;

use baton_core::Request;

use crate::testing::{ScriptedWorker, soon};
use crate::{Gateway, GenerateRequest, Generation, Prompt};

/// A request for the prompt `Hi`, as `edit` changes it.
fn ask(edit: impl FnOnce(&mut GenerateRequest)) -> GenerateRequest {
    let mut request = GenerateRequest::new(Prompt::text("Hi"));
    edit(&mut request);
    request
}

/// A request that the worker has accepted.
struct Started {
    generation: Generation,
    /// Its id on the link.
    id: u64,
    /// What the worker was sent.
    sent: Request,
}

async fn start(gateway: &Gateway, worker: &mut ScriptedWorker, asked: GenerateRequest) -> Started {
    let (generation, (id, sent)) = tokio::join!(soon(gateway.generate(asked)), worker.accept());
    Started { generation: generation.unwrap(), id, sent }
}
