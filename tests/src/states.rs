//! Models with a recurrent state as real processes: the checks that run on every device.
//! Answers are compared with their log-probabilities, bit for bit.

use std::path::Path;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{ForkSessionRequest, GenerateRequest, OpenSessionRequest, Tokens};
use futures::future::join_all;
use tempfile::TempDir;

use crate::Server;
use crate::groups::Device;
use crate::handoff::{Counts, PAGE, Pools, SMALL_STEPS, answer, computed, content, fresh, seeded};

pub(crate) const UNCACHED: &str = "--no-enable-prefix-caching";

pub(crate) async fn serve(device: Device, model: &Path, flags: &str) -> Server {
    let gpu = if device == Device::Gpu { "--device cuda:0 --deterministic" } else { "" };
    device.stage("a server is ready", Server::serve(model, &format!("{gpu} {flags}"))).await
}

/// How much of `--kv-cache-tokens` one state takes.
pub async fn state_tokens(server: &Server) -> u32 {
    let worker = server.grpc.describe_worker().await;
    worker.state_pages.div_ceil(worker.cache_groups.len() as u32) * PAGE
}

pub(crate) fn prompt_of(request: &GenerateRequest) -> &[u32] {
    let Some(Input::Tokens(Tokens { ids })) = &request.input else { panic!("{request:?}") };
    ids
}

/// A request whose prompt is `history` and then 30 tokens of its own.
pub(crate) fn after(history: &[u32]) -> GenerateRequest {
    let request = seeded(fresh(30, 20));
    let ids = [history, prompt_of(&request)].concat();
    GenerateRequest { input: Some(Input::Tokens(Tokens { ids })), ..request }
}

/// Checks the answer of `server` against that of `reference`, and returns its cached tokens.
pub(crate) async fn cached_tokens(
    server: &Server,
    reference: &Server,
    request: &GenerateRequest,
) -> u32 {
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

/// Takes a turn of `new` tokens in a session that holds `history`, and checks it against the
/// stateless request. Returns how much of the history was computed again.
async fn take_turn(
    [server, reference]: [&Server; 2],
    session_id: &str,
    history: &mut Vec<u32>,
    new: u32,
) -> u32 {
    // The answer is so long that the next turn needs the snapshot at its end, and not the prompt's.
    let (known, turn) = (history.len() as u32, seeded(fresh(new, 69)));
    history.extend(prompt_of(&turn));
    let input = Some(Input::Tokens(Tokens { ids: history.clone() }));
    let want = answer(reference, &GenerateRequest { input, ..turn.clone() }).await;
    let turn = GenerateRequest { session_id: session_id.into(), ..turn };
    let got = server.grpc.generate(turn).await.unwrap();
    let cached_tokens = got.usage.expect("it is complete").cached_tokens;
    history.extend(&got.token_ids);
    assert_eq!(content(got), want, "{session_id} after {known} tokens");
    known - cached_tokens
}

/// Turns that end all over a page, a fork of an earlier turn, and a turn after a restart.
pub async fn check_sessions(device: Device, model: &Path, flags: &str) {
    let folder = TempDir::new().unwrap();
    let store = folder.path().join("sessions");
    let uncached = format!("--kv-cache-tokens 32K {UNCACHED}");
    let flags =
        format!("--kv-cache-tokens 32K {SMALL_STEPS} --session-store {} {flags}", store.display());
    let (reference, mut server) =
        tokio::join!(serve(device, model, &uncached), serve(device, model, &flags));
    let open = OpenSessionRequest { session_id: "main".into() };
    server.grpc.sessions().open_session(open).await.unwrap();

    let (mut history, mut ends) = (Vec::new(), Vec::new());
    for new in [75, 1, 9, 12, 40, 3] {
        let lag = take_turn([&server, &reference], "main", &mut history, new).await;
        assert!(lag <= 2 * PAGE, "{lag} tokens of the history were computed again");
        ends.push(history.len());
    }

    // A state cannot be wound back, so the fork needs a snapshot that later turns have passed.
    let (session_id, new_session_id) = ("main".into(), "fork".into());
    let fork = ForkSessionRequest { session_id, turn_count: Some(2), new_session_id };
    server.grpc.sessions().fork_session(fork).await.unwrap();
    let lag = take_turn([&server, &reference], "fork", &mut history[..ends[1]].to_vec(), 5).await;
    assert!(lag <= 2 * PAGE, "the fork computed {lag} tokens again");

    server.wait_until_idle().await;
    server.process.signal("KILL");
    server.process.wait().await;
    let (server, known) = (serve(device, model, &flags).await, history.len() as u32);
    assert_eq!(take_turn([&server, &reference], "main", &mut history, 5).await, known);
}

/// More requests than a pool of three states and a few pages can hold.
pub async fn check_preemption(device: Device, model: &Path, flags: &str) {
    let reference = serve(device, model, &format!("--kv-cache-tokens 32K {UNCACHED}")).await;
    let pool_tokens = 3 * state_tokens(&reference).await + 20 * PAGE;
    let crowded = serve(device, model, &format!("--kv-cache-tokens {pool_tokens} {flags}")).await;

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
