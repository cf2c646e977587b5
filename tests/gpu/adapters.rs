//! LoRA adapters and what trainers read, through the real binary.

use baton_conformance::AdapterFixture;
use baton_core::{Adapter, Request};
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_tests::Server;
use baton_tests::groups::{Device, Direct, Group, request};
use baton_tests::grpc::greedy;
use baton_tests::handoff::{answer, seeded};
use baton_tests::models::fixture;
use futures::future::join_all;

const LIMITS: &str =
    "--kv-cache-tokens 4096 --max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 256";

/// Each is served under the name of its fixture.
fn modules(names: &[&str]) -> String {
    let module =
        |name: &&str| format!(" {name}={}", fixture(&format!("adapters/{name}")).display());
    format!("--enable-lora --lora-modules{}", String::from_iter(names.iter().map(module)))
}

async fn serve(flags: &str) -> Server {
    let flags = format!("--device cuda --served-model-name base {LIMITS} {flags}");
    Server::serve(fixture("qwen3-moe"), &flags).await
}

fn ask(model: &str) -> GenerateRequest {
    let request = seeded(greedy("A prompt that fills more than a page of the cache.", 20));
    GenerateRequest { model: model.into(), logprobs: Some(0), ..request }
}

#[tokio::test]
async fn adapters_that_share_a_slot_answer_as_alone_and_the_base_as_without_them() {
    let names = ["qwen3-moe", "qwen3-moe-router", "base"];
    let flags = format!("{} --max-loras 1", modules(&names[..2]));
    let (server, plain) = tokio::join!(serve(&flags), serve(""));
    let together = join_all(names.map(|name| answer_of(&server, name))).await;
    for (name, got) in names.iter().zip(&together) {
        assert_eq!(*got, answer_of(&server, name).await, "{name}");
    }
    assert!(together[0] != together[1] && together[1] != together[2]);
    assert_eq!(together[2], answer_of(&plain, "base").await);
}

async fn answer_of(server: &Server, model: &str) -> Vec<baton_proto::v1::TokenLogprobs> {
    answer(server, &ask(model)).await.logprobs
}

#[tokio::test]
async fn a_sample_of_an_adapter_is_rescored_with_its_logits_and_experts() {
    let reports = "--enable-return-routed-experts --logprobs-mode raw_logits";
    let server = serve(&format!("{} {reports}", modules(&["qwen3-moe"]))).await;
    let request =
        GenerateRequest { routed_experts_prompt_start: Some(0), echo: true, ..ask("qwen3-moe") };
    let sample = server.grpc.generate(request.clone()).await.unwrap();
    let ids = [&sample.prompt_token_ids[..], &sample.token_ids].concat();
    let input = Some(Input::Tokens(Tokens { ids }));
    let rescore =
        GenerateRequest { input, max_tokens: Some(0), prompt_logprobs: Some(0), ..request };
    let scored = server.grpc.generate(rescore).await.unwrap();
    assert!(sample.logprobs.len() == 20 && scored.prompt_logprobs.ends_with(&sample.logprobs));
    assert!(sample.logprobs.iter().any(|it| it.chosen.as_ref().unwrap().logprob > 0.0));
    assert!(sample.routed_experts.is_some() && scored.routed_experts == sample.routed_experts);
}

/// The adapter changes the routers, and each rank routes the other's tokens too.
#[tokio::test]
async fn ranks_that_share_experts_route_by_each_others_adapters() {
    const NAME: &str = "qwen3-moe-router";
    let flags = format!("{LIMITS} {}", modules(&[NAME]));
    let group = Group::new(Device::Gpu, "qwen3-moe", 2, &flags).await;
    let (ranks, solo) = tokio::join!(group.form(), group.outsider());
    let adapter = Adapter::named(AdapterFixture::named(NAME).adapter.digest);
    let adapted = |seed| Request { adapter: Some(adapter.clone()), ..request(seed, 40, 20) };
    let asked = [(0, adapted(0)), (1, adapted(1)), (1, request(2, 30, 20))];
    let got = join_all(asked.iter().map(|(rank, it)| Direct::run(&ranks[*rank], it))).await;
    assert_eq!(got, join_all(asked.iter().map(|(_, it)| Direct::run(&solo, it))).await);
}
