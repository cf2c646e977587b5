//! Images in routing, failover, hand-off and the tiers of the cache.

use baton_proto::v1::GenerateRequest;
use baton_proto::v1::image::Source;
use baton_tests::groups::Device;
use baton_tests::handoff::{answer, computed, fresh, seeded};
use baton_tests::images::check_hand_off;
use baton_tests::models::fixture;
use baton_tests::{Cluster, Server};

use super::refusals::{check, cut_off_png};
use super::{chat, file, message, tiny_vlm};
use crate::failover::exact::tapped;
use crate::failover::{Reader, SMALL_POOL, content, failovers};

fn about(name: &str, max_tokens: u32) -> GenerateRequest {
    seeded(chat(vec![message(Source::File(file(name)))], max_tokens))
}

#[tokio::test]
async fn a_stream_about_an_image_is_the_same_after_a_kill() {
    let (cluster, model) = (Cluster::start().await, tiny_vlm());
    let (plain, (worker, tap)) =
        tokio::join!(Server::serve(&model, SMALL_POOL), tapped(&cluster, &model, ""));
    let want = content(plain.grpc.generate(about("plain.jpg", 40)).await.unwrap());

    // The stream must not move to this worker, and a new request with an image must not start there.
    let _of_text = cluster.worker(&model, &format!("{SMALL_POOL} --language-model-only")).await;
    let gateway = cluster.gateway(2, "").await;
    tap.cut_after(10);
    let mut reader = Reader::open(&gateway, about("plain.jpg", 40)).await;
    reader.read(10 - reader.answer.token_ids.len()).await;
    let _successor = cluster.worker(&model, SMALL_POOL).await;
    gateway.wait_for_workers(3).await;
    worker.process.signal("KILL");
    assert_eq!((reader.finish().await, failovers(&gateway).await), (want, 1));
}

#[tokio::test]
async fn an_image_returns_to_its_worker_and_a_damaged_one_goes_no_further() {
    // This model's image begins in the first page, so the prompts have no page in common.
    let (cluster, model) = (Cluster::start().await, fixture("images/qwen3-vl"));
    let worker = || cluster.worker(&model, SMALL_POOL);
    let (first, second, gateway) = tokio::join!(worker(), worker(), cluster.gateway(2, ""));
    for is_known in [false, true] {
        for name in ["plain.png", "plain.gif", "grey.png", "clear.png"] {
            let usage = gateway.grpc.generate(about(name, 2)).await.unwrap().usage.unwrap();
            let want = if is_known { (usage.prompt_tokens - 1) / 16 * 16 } else { 0 };
            assert_eq!(usage.cached_tokens, want, "{name}");
        }
    }
    assert!(computed(&first).await > 0 && computed(&second).await > 0);

    check(&gateway, &[&cut_off_png()], "cannot be decoded").await;
    assert_eq!(failovers(&gateway).await, 0);
    gateway.wait_for_workers(2).await;
}

#[tokio::test]
async fn a_prompt_with_an_image_is_handed_off() {
    check_hand_off(Device::Cpu, &tiny_vlm(), SMALL_POOL).await;
}

#[tokio::test]
async fn the_disk_gives_an_image_its_own_pages_after_a_restart() {
    let (folder, model) = (tempfile::tempdir().unwrap(), fixture("images/qwen3-vl"));
    let flags = format!("--kv-cache-tokens 512 --kv-offloading-dir {}", folder.path().display());
    let killed = Server::serve(&model, &flags).await;
    let want = answer(&killed, &about("plain.png", 8)).await;
    // These push its pages out of the pool.
    for _ in 0..4 {
        killed.grpc.generate(fresh(400, 1)).await.unwrap();
        killed.wait_until_idle().await;
    }
    drop(killed);

    let server = Server::serve(&model, &flags).await;
    let other = server.grpc.generate(about("grey.png", 8)).await.unwrap();
    let same = server.grpc.generate(about("plain.png", 8)).await.unwrap();
    let cached = [&other, &same].map(|it| it.usage.unwrap().cached_tokens > 0);
    assert_eq!((cached, same.logprobs), ([false, true], want.logprobs));
}
