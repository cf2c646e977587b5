//! Models with a recurrent state as real processes: the checks that run on every device.
//! Answers are compared with their log-probabilities, bit for bit.

use std::path::Path;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use futures::future::join_all;

use crate::Server;
use crate::groups::Device;
use crate::handoff::{Counts, PAGE, Pools, SMALL_STEPS, answer, computed, content, fresh, seeded};

const UNCACHED: &str = "--no-enable-prefix-caching";

async fn serve(device: Device, model: &Path, flags: &str) -> Server {
    let gpu = if device == Device::Gpu { "--device cuda:0 --deterministic" } else { "" };
    device.stage("a server is ready", Server::serve(model, &format!("{gpu} {flags}"))).await
}

fn prompt_of(request: &GenerateRequest) -> &[u32] {
    let Some(Input::Tokens(Tokens { ids })) = &request.input else { panic!("{request:?}") };
    ids
}

/// A request whose prompt is `history` and then 30 tokens of its own.
fn after(history: &[u32]) -> GenerateRequest {
    let request = seeded(fresh(30, 20));
    let ids = [history, prompt_of(&request)].concat();
    GenerateRequest { input: Some(Input::Tokens(Tokens { ids })), ..request }
}

/// Checks the answer of `server` against that of `reference`, and returns its cached tokens.
async fn cached_tokens(server: &Server, reference: &Server, request: &GenerateRequest) -> u32 {
    let got = server.grpc.generate(request.clone()).await.unwrap();
    let cached_tokens = got.usage.expect("it is complete").cached_tokens;
    assert_eq!(content(got), answer(reference, request).await);
    cached_tokens
}

/// Next turns, users behind a system prompt, and several answers to one prompt.
pub async fn check_snapshots(device: Device, model: &Path, flags: &str) {
    let uncached = format!("--kv-cache-tokens 32K {UNCACHED}");
    let flags = format!("--kv-cache-tokens 32K {SMALL_STEPS} {flags}");
    let (reference, server) =
        tokio::join!(serve(device, model, &uncached), serve(device, model, &flags));
    let cached =
        async |request: GenerateRequest| cached_tokens(&server, &reference, &request).await;

    // The snapshot is before the last eight tokens of the prompt.
    for (len, snapshot) in [(207, 192), (208, 192), (215, 192), (216, 208)] {
        let first = seeded(fresh(len, 60));
        assert_eq!(cached(first.clone()).await, 0);
        assert_eq!(cached(after(&prompt_of(&first)[..len as usize - 4])).await, snapshot, "{len}");
        let history = [prompt_of(&first), &answer(&reference, &first).await.token_ids].concat();
        let lag = len + 60 - cached(after(&history)).await;
        assert!(lag <= 2 * PAGE, "the next turn computed {lag} tokens again");
    }

    let system = fresh(330, 1);
    let user = || cached(after(prompt_of(&system)));
    assert_eq!([user().await, user().await], [0, 0]);
    let third = user().await;
    // A drafter may have the last page computed again.
    assert!([320, 320 - PAGE].contains(&third), "{third} tokens of the system prompt were cached");

    let (before, shared) = (computed(&server).await, seeded(fresh(300, 20)));
    join_all([(); 4].map(|()| cached(shared.clone()))).await;
    assert_eq!(computed(&server).await - before, 300 + 3 * (300 - 288));

    let scored = GenerateRequest { prompt_logprobs: Some(1), ..shared };
    assert_eq!(cached(scored).await, 0);
    server.wait_until_idle().await;
}

/// More requests than a pool of three states and a few pages can hold.
pub async fn check_preemption(device: Device, model: &Path, flags: &str) {
    let reference = serve(device, model, &format!("--kv-cache-tokens 32K {UNCACHED}")).await;
    let worker = reference.grpc.describe_worker().await;
    let pages = 3 * worker.state_pages.div_ceil(worker.cache_groups.len() as u32) + 20;
    let crowded =
        serve(device, model, &format!("--kv-cache-tokens {} {flags}", pages * PAGE)).await;

    let crowd: Vec<_> = (0..5).map(|at| seeded(fresh(20 + 7 * at, 200))).collect();
    let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
    let (got, want) = tokio::join!(ask(&crowded), ask(&reference));
    assert_eq!(got, want);
    assert!(crowded.http.metric("baton_preemptions_total").await > 0.0);
    crowded.wait_until_idle().await;
}

/// Prompts whose snapshot is just before, at and just after the end of a page or a chunk.
pub async fn check_hand_off(device: Device, model: &Path, flags: &str, transport: &str) {
    let pools = Pools::new(device, model, &format!("{SMALL_STEPS} {flags}")).await;
    let flags = format!("--kv-transport {transport}");
    let (solo, [gateway, prefill, generation]) = tokio::join!(pools.solo(), pools.start(&flags));

    for len in [9, 23, 24, 63, 64, 65, 71, 72, 73, 320] {
        let request = seeded(fresh(len, 20));
        let (before, remote) = (Counts::of(&generation).await, computed(&prefill).await);
        assert_eq!(answer(&gateway, &request).await, answer(&solo, &request).await, "{len}");
        let (gained, moved) = (before.gained(&generation).await, (len - 8) / PAGE * PAGE);
        // What follows the prompt's snapshot, and the first new token.
        assert_eq!((gained.ok, gained.fallback, gained.computed), (1, 0, len - moved + 1), "{len}");
        assert_eq!(computed(&prefill).await - remote, len);
        let used = [gained.grpc_bytes > 0, gained.nccl_bytes > 0];
        assert_eq!(used, ["grpc", "nccl"].map(|name| name == transport && moved > 0));
    }

    let system = fresh(100, 1);
    let crowd: Vec<_> = (0..8).map(|at| after(&prompt_of(&system)[..30 + 10 * at])).collect();
    let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
    let before = Counts::of(&generation).await;
    assert_eq!(ask(&gateway).await, ask(&solo).await);
    assert_eq!(before.gained(&generation).await.ok, 8);
    prefill.wait_until_idle().await;
}
