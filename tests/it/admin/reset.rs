//! `/reset_prefix_cache`.

use std::fs;

use baton_tests::Server;
use baton_tests::crowd::while_it_runs;
use baton_tests::models::fixture;

use super::{LONG, SECRETS, answer, cached_tokens, post, request};

#[tokio::test]
async fn it_empties_the_pool_the_host_tier_and_the_disk() {
    for model in ["llama", "qwen3.5"] {
        let disk = tempfile::tempdir().unwrap();
        let tiers =
            format!("--kv-offloading-size 0.1 --kv-offloading-dir {}", disk.path().display());
        let flags = format!("{SECRETS} --kv-cache-tokens 1024 --max-model-len 256 {tiers}");
        let server = Server::serve(fixture(model), &flags).await;
        // Beside its blocks, the folder has the file that names their owner.
        let blocks = || fs::read_dir(disk.path().join("baton-kv-0")).unwrap().count() - 1;
        for seed in 0..8 {
            assert_eq!(cached_tokens(&server, seed).await, 0);
        }
        assert!(cached_tokens(&server, 0).await > 0 && blocks() > 0);

        assert_eq!(post(&server, "/reset_prefix_cache").await["success"], true);
        assert_eq!(blocks(), 0);
        for seed in 0..8 {
            assert_eq!(cached_tokens(&server, seed).await, 0, "{model}");
        }
        assert!(cached_tokens(&server, 7).await > 0);
    }
}

#[tokio::test]
async fn a_running_answer_keeps_its_pages_or_computes_them_again_and_stays_the_same() {
    let server = Server::serve(fixture("llama"), SECRETS).await;
    let long = request(1, LONG);
    let want = answer(&server, &long).await;
    let got = while_it_runs(&server, answer(&server, &long), async |_crowd| {
        let report = post(&server, "/reset_prefix_cache").await;
        assert!(report["success"] == false && report["held_pages"] != 0, "{report}");
        let report = post(&server, "/reset_prefix_cache?reset_running_requests=True").await;
        assert_eq!(report["success"], true);
    });
    assert!(got.await == want);
}
