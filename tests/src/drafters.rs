//! Checks of draft models, which run on every device.

use std::path::Path;

use serde_json::{Value, json};

use crate::models::Variant;
use crate::speculation::{ACCEPTED, answer, pinned};
use crate::{Server, eventually, merged};

const DRAFTED: &str = "baton_speculative_draft_tokens_total";
const DRAFTS: u64 = 3;

/// A plain server, and one on which a model drafts for itself.
struct SelfDrafting {
    plain: Server,
    drafting: Server,
}

impl SelfDrafting {
    async fn start(model: &Path, drafter: &Path, flags: &str) -> Self {
        let config = json!({"method": "draft_model", "model": drafter,
            "num_speculative_tokens": DRAFTS, "disable_by_batch_size": 3});
        let drafting =
            format!("{flags} --max-num-seqs 4 --max-num-batched-tokens 40 {}", pinned(&config));
        let (plain, drafting) =
            tokio::join!(Server::serve(model, flags), Server::serve(model, &drafting));
        Self { plain, drafting }
    }

    /// How many tokens `work` had drafted. Each must have been accepted.
    async fn drafted_by(&self, work: impl Future) -> u64 {
        let http = &self.drafting.http;
        let before = http.metric(DRAFTED).await;
        work.await;
        self.drafting.wait_until_idle().await;
        let drafted = http.metric(DRAFTED).await;
        assert_eq!(http.metric(ACCEPTED).await, drafted, "a model rejected its own draft");
        (drafted - before) as u64
    }

    async fn check(&self, body: &Value) {
        let (want, got) = tokio::join!(answer(&self.plain, body), answer(&self.drafting, body));
        assert_eq!(got, want, "{body}");
    }
}

/// Greedy for an even `seed`. Its answer is one token, then `steps` steps with all their drafts.
fn request(seed: u64, prompt_len: u64, steps: u64) -> Value {
    let prompt: Vec<_> = (0..prompt_len).map(|at| 3 + (seed + at * at) % 293).collect();
    json!({"prompt": prompt, "max_tokens": 1 + steps * (DRAFTS + 1), "ignore_eos": true,
        "logprobs": 2, "temperature": seed % 2, "top_k": 50, "seed": seed})
}

/// A model that drafts for itself is never wrong, unless its own KV is: so none of its drafts may be
/// rejected, after a cache hit or after speculation has been off.
pub async fn check_self_drafting(model: &Path, flags: &str) {
    let flags = format!("{flags} --max-model-len 4096 --kv-cache-tokens 8192");
    let pair = SelfDrafting::start(model, model, &flags).await;
    for seed in [0, 1] {
        let body = request(seed, 210, 5);
        assert_eq!(pair.drafted_by(pair.check(&body)).await, 5 * DRAFTS);
        // Reading the prompt again would take the drafter several steps, which would have no drafts.
        let prefilled = async || pair.drafting.http.metric("baton_prefill_tokens_total").await;
        let before = prefilled().await;
        assert_eq!(pair.drafted_by(pair.check(&body)).await, 5 * DRAFTS);
        assert_eq!(prefilled().await - before, 2.0, "the cache missed");

        // Three short requests switch it off during a long prompt, which it then has to catch up on.
        eventually("speculation has been off, and on again", async || {
            let salt =
                json!({"cache_salt": pair.drafting.wait_until_idle().await.steps.to_string()});
            let long = merged(request(seed, 2010, 50), salt);
            let short = merged(request(1, 5, 10), json!({"n": 3}));
            let both = async { tokio::join!(pair.check(&long), pair.check(&short)) };
            let drafted = pair.drafted_by(both).await;
            (31 * DRAFTS..48 * DRAFTS).contains(&drafted).then_some(())
        })
        .await;
    }
}

/// The executor would refuse a position past the drafter's context, and the server would fail.
pub async fn check_shorter_context(model: &Path, flags: &str) {
    let drafter = Variant::of(model);
    drafter.edit("config.json", |config| config["max_position_embeddings"] = 40.into());
    let flags = format!("{flags} --max-model-len 64 --kv-cache-tokens 256");
    let pair = SelfDrafting::start(model, drafter.as_ref(), &flags).await;
    // The last draft of a step is never fed, so it may lie just past the context.
    for (prompt_len, drafted) in [(30, 3 + 3 + 2), (38, 2), (39, 1), (40, 0), (47, 0)] {
        let body = request(prompt_len, prompt_len, 4);
        assert_eq!(pair.drafted_by(pair.check(&body)).await, drafted, "{prompt_len}");
    }
}
