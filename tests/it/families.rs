//! A family's tokens are the same alone, chunked, cached, preempted, speculated and handed off.
//! Most of their windows are shorter than the prompts, so pages leave them all along.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_tests::groups::Device;
use baton_tests::handoff::{Counts, PAGE, Pools, SMALL_STEPS, answer, content, fresh, seeded};
use baton_tests::models::fixture;
use baton_tests::speculation::{ACCEPTED, pinned};
use baton_tests::{Server, eventually};
use futures::future::join_all;
use serde_json::json;

const PROMPT_TOKENS: u32 = 150;
const ANSWER_TOKENS: u32 = 50;

/// The request with its answer and a few more tokens as the prompt.
fn next_turn(request: &GenerateRequest, answer: &GenerateResponse) -> GenerateRequest {
    let Some(Input::Tokens(mut tokens)) = request.input.clone() else { unreachable!() };
    tokens.ids.extend(answer.token_ids.iter().chain(&[5, 6, 7]));
    GenerateRequest { input: Some(Input::Tokens(tokens)), ..request.clone() }
}

/// Two turns of a conversation, with the answers that each gets in one piece and with no cache.
struct Conversation([(GenerateRequest, GenerateResponse); 2]);

impl Conversation {
    async fn new(solo: &Server) -> Self {
        let first = seeded(fresh(PROMPT_TOKENS, ANSWER_TOKENS));
        let first_answer = answer(solo, &first).await;
        let second = next_turn(&first, &first_answer);
        let second_answer = answer(solo, &second).await;
        Self([(first, first_answer), (second, second_answer)])
    }

    /// The second turn must find the first in the cache.
    async fn check(&self, server: &Server, how: &str) {
        let computed = PROMPT_TOKENS + ANSWER_TOKENS - 1;
        for ((request, want), cached) in self.0.iter().zip([0, computed / PAGE * PAGE]) {
            let got = server.grpc.generate(request.clone()).await.unwrap();
            assert_eq!(got.usage.unwrap().cached_tokens, cached, "{how}");
            assert_eq!(content(got), *want, "{how}");
        }
    }
}

async fn check(family: &str) {
    let model = fixture(family);
    let serve = async |flags: &str| Server::serve(&model, &format!("--threads 1 {flags}")).await;
    let solo = serve("--no-enable-prefix-caching --enforce-eager").await;
    let conversation = Conversation::new(&solo).await;

    let small = serve(&format!("{SMALL_STEPS} --kv-cache-tokens 256")).await;
    conversation.check(&small, "chunked and cached").await;
    let crowd: Vec<_> = (0..8).map(|at| seeded(fresh(4 + at, 120))).collect();
    let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
    let want = ask(&solo).await;
    // A crowd that arrives spread out may fit, above all in a model that has only windows.
    eventually("a request is preempted", async || {
        assert_eq!(ask(&small).await, want, "preempted");
        (small.wait_until_idle().await.preemptions > 0).then_some(())
    })
    .await;

    let trees = serve(&pinned(&json!({"method": "lookahead"}))).await;
    conversation.check(&trees, "with trees").await;
    let drafting = serve(&pinned(&json!({"method": "draft_model", "model": model}))).await;
    conversation.check(&drafting, "with a draft model").await;
    let drafted = drafting.http.metric("baton_speculative_draft_tokens_total").await;
    assert!(drafted > 0.0 && drafting.http.metric(ACCEPTED).await == drafted);

    let pools = Pools::new(Device::Cpu, &model, SMALL_STEPS).await;
    let [gateway, _prefill, generation] = pools.start("").await;
    for (request, want) in &conversation.0 {
        let before = Counts::of(&generation).await;
        assert_eq!(answer(&gateway, request).await, *want, "handed off");
        let gained = before.gained(&generation).await;
        assert!(gained.ok == 1 && gained.computed <= PAGE, "{gained:?}");
    }
}

/// A test for each fixture, named after it.
macro_rules! families {
    ($($name:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            check(&stringify!($name).replace('_', "-")).await;
        }
    )*};
}

families!(gemma3, gemma4, gemma4_moe, gemma4_small, gpt_oss_mxfp4);
families!(ministral, mistral, mistral3, olmo3, phi3, phi4_mini, smollm3);
families!(deepseek_v3, glm_5, glm_4_moe, minimax_m2);

/// The fixture's window of 24 tokens reaches back two pages.
#[tokio::test]
async fn a_model_with_only_windows_outgrows_its_pool_and_hands_off_one_window() {
    let pools = Pools::new(Device::Cpu, fixture("mistral"), "").await;
    let flags = format!("{SMALL_STEPS} --kv-cache-tokens 128");
    let (solo, [gateway, _prefill, generation]) = tokio::join!(pools.solo(), pools.start(&flags));
    let mut moved = Vec::new();
    for request in [fresh(PAGE, 9), fresh(1000, 200)] {
        let before = Counts::of(&generation).await;
        assert_eq!(answer(&gateway, &request).await, answer(&solo, &request).await);
        moved.push(before.gained(&generation).await.grpc_bytes);
    }
    assert!(moved[0] > 0 && moved[1] == 2 * moved[0], "{moved:?}");
}
