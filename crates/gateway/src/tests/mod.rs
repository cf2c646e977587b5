//! The whole pipeline against a scripted worker.

mod answers;
mod batches;
mod failover;
mod failures;
mod harmony;
mod reasoning;
mod requests;
mod routed;
mod scaling;
mod startup;
mod suspects;
mod tenants;
mod tools;

use std::sync::{Arc, LazyLock, mpsc};

use baton_core::{Request, TokenId};
use baton_grammar::{Compiler, Matcher};

use crate::testing::{EOS, ScriptedWorker, soon};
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

/// Whether the masks let a model write exactly `answer`, and then stop. Its tokens are the bytes,
/// [`EOS`] and seven more special ones.
pub fn can_write(grammar: &str, answer: &[TokenId]) -> bool {
    static COMPILER: LazyLock<Arc<Compiler>> = LazyLock::new(|| {
        let texts = || Ok((0..=u8::MAX).map(|byte| vec![byte]).chain(vec![vec![]; 8]).collect());
        Arc::new(Compiler::new(texts))
    });
    let mut matcher = Matcher::new(&COMPILER, &grammar.into(), &[EOS]);
    for (at, next) in answer.iter().chain([&EOS]).enumerate() {
        let (sender, finished) = mpsc::channel();
        let job = matcher.start_masks(&answer[..at], &[], move || sender.send(()).unwrap());
        finished.recv().unwrap();
        matcher = job.take().unwrap().unwrap();
        if matcher.take_masks().unwrap()[0][*next as usize / 32] >> (next % 32) & 1 == 0 {
            return false;
        }
    }
    true
}
