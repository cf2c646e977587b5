//! `/pause`, `/resume`, `/sleep` and `/wake_up`.

use std::fs;

use baton_conformance::save_checkpoint;
use baton_tests::crowd::{Crowd, while_it_runs};
use baton_tests::groups::{Device, Group};
use baton_tests::models::{fixture, smol, tiny};
use baton_tests::{Cluster, Server, assert_contains};
use serde_json::json;

use super::*;

/// `/is_paused` and `/is_sleeping`, which agree.
async fn is_paused(server: &Server) -> bool {
    let ask = async |field: &str| {
        let reply = server.http.get(&format!("/{field}")).bearer_auth(KEY).send().await.unwrap();
        reply.json::<Value>().await.unwrap()[field].as_bool().unwrap()
    };
    let is_paused = ask("is_paused").await;
    assert_eq!(ask("is_sleeping").await, is_paused);
    is_paused
}

#[tokio::test]
async fn a_running_answer_is_aborted_finished_or_kept() {
    let (server, long) = (Server::serve(tiny(), SECRETS).await, request(1, LONG));
    let want = answer(&server, &long).await;
    let pause = async |path| {
        post(&server, path).await;
        assert!(is_paused(&server).await);
    };
    for (path, resume) in [("/pause", "/resume"), ("/sleep", "/wake_up")] {
        let aborted = check_unavailable(&server, &long, "aborted");
        while_it_runs(&server, aborted, async |_crowd| pause(path).await).await;
        post(&server, resume).await;
        assert!(!is_paused(&server).await);
    }

    let got = while_it_runs(&server, answer(&server, &long), async |crowd| {
        let leave = async {
            server.wait_for_metric(PAUSED, 1.0).await;
            drop(crowd);
        };
        tokio::join!(pause("/pause?mode=wait"), leave);
    });
    assert!(got.await == want);
    post(&server, "/resume").await;
    assert_eq!(cached_tokens(&server, 1).await, 0);

    let kept = Crowd::SIZE + 1;
    let got = while_it_runs(&server, answer(&server, &long), async |_crowd| {
        pause("/pause?mode=keep").await;
        let (status, report) = try_update(&server, tiny()).await;
        assert_eq!(status, 409, "{report}");
        assert_contains(report["message"].as_str().unwrap(), &format!("{kept} unfinished answers"));
        post(&server, "/resume").await;
        pause("/sleep?level=2&mode=keep").await;
        server.wait_for_metric("baton_requests_waiting", f64::from(kept)).await;
        post(&server, "/wake_up").await;
    });
    assert!(got.await == want);
}

#[tokio::test]
async fn a_new_request_waits_within_a_limit_and_every_probe_passes() {
    let (cluster, request) = (Cluster::start().await, request(1, 9));
    let hasty = format!("{SECRETS} --max-pause-wait 50ms");
    let (worker, gateway, hasty) = tokio::join!(
        cluster.worker(tiny(), SECRETS),
        cluster.gateway(1, SECRETS),
        cluster.gateway(1, &hasty)
    );
    let want = answer(&gateway, &request).await;
    for (pause, resume) in [("/pause?clear_cache=false", "/resume"), ("/sleep?level=2", "/wake_up")]
    {
        post(&gateway, pause).await;
        let meanwhile = async {
            gateway.wait_for_metric(HELD, 1.0).await;
            check_unavailable(&hasty, &request, "--max-pause-wait").await;
            for server in [&worker, &gateway] {
                for probe in ["/health", "/ready"] {
                    assert_eq!(server.http.status(probe).await, 200, "{probe}");
                }
            }
            assert_eq!(gateway.http.status("/v1/models").await, 200);
            post(&hasty, resume).await;
        };
        assert_eq!(tokio::join!(answer(&gateway, &request), meanwhile).0, want);
    }
    for query in ["sleep?level=3", "sleep?level=one", "pause?mode=stop", "wake_up?tags=all"] {
        assert_eq!(try_post(&gateway, &format!("/{query}"), json!({})).await.0, 400);
    }
    for path in ["/pause", "/sleep", "/wake_up", "/reset_prefix_cache"] {
        assert_eq!(try_post(&gateway, path, json!({"mode": "keep"})).await.0, 400);
    }
    assert!(!is_paused(&gateway).await);
}

#[tokio::test]
async fn a_paused_server_stops_without_waiting_for_its_requests() {
    let mut server = Server::serve(tiny(), &format!("{SECRETS} --drain-timeout 1h")).await;
    let request = request(1, 9);
    post(&server, "/pause").await;
    let stop = async {
        server.wait_for_metric(HELD, 1.0).await;
        server.process.signal("TERM");
    };
    let ((status, body), ()) = tokio::join!(try_post(&server, COMPLETIONS, request), stop);
    assert_eq!(status, 503, "{body}");
    assert!(server.process.wait().await.success());
}

#[tokio::test]
async fn a_trainer_wakes_the_weights_replaces_them_and_wakes_the_rest() {
    for flags in ["", "--tensor-parallel-size 2", "--data-parallel-size 2 --enable-expert-parallel"]
    {
        let (model, request) = (fixture("mixtral"), request(1, 9));
        let folder = checkpoint(&model, 0);
        let server = Server::serve(&folder, &format!("{SECRETS} {flags}")).await;
        let want = answer(&server, &request).await;
        for level in 0..=2 {
            assert_eq!(post(&server, &format!("/sleep?level={level}")).await["level"], level);
            assert_eq!(post(&server, "/wake_up").await["status"], "awake");
            assert_eq!(answer(&server, &request).await, want, "{flags}");
        }

        post(&server, "/sleep?level=2").await;
        let discarded = r#"vllm:engine_sleep_state{engine="0",sleep_state="discard_all"}"#;
        assert_eq!(server.http.metric(discarded).await, 1.0);
        assert_eq!(post(&server, "/resume").await["status"], "sleeping");
        save_checkpoint(&model, folder.path(), 1);
        let (status, report) = try_post(&server, "/wake_up", json!({})).await;
        assert_eq!(status, 409, "{report}");
        assert_contains(report["message"].as_str().unwrap(), "no longer has them");

        assert_eq!(post(&server, "/wake_up?tags=weights").await["status"], "sleeping");
        update(&server, &folder).await;
        assert!(is_paused(&server).await);
        assert_eq!(post(&server, "/wake_up?tags=kv_cache").await["status"], "awake");
        assert_eq!(answer(&server, &request).await, fresh_answer(&folder, &request).await);
    }
}

#[tokio::test]
async fn a_sleeping_rank_ends_when_another_has_restarted() {
    let group = Group::new(Device::Cpu, "mixtral", 2, SECRETS).await;
    let mut ranks = group.form().await;
    post(&group.cluster.gateway(2, SECRETS).await, "/sleep?level=2").await;
    ranks[1].process.signal("KILL");
    ranks[1] = group.rank(1, "").await;
    assert!(!ranks[0].process.wait().await.success());
    assert_contains(&ranks[0].process.log(), "restart it too");
}

#[tokio::test]
async fn sleep_gives_the_weights_memory_back_and_updates_keep_none() {
    let server = Server::serve(smol(), SECRETS).await;
    let weights = fs::metadata(smol().join("model.safetensors")).unwrap().len();
    let resident = || {
        let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    };
    let (want, awake) = (answer(&server, &request(1, 4)).await, resident());
    update(&server, smol()).await;
    let updated = resident();
    post(&server, "/sleep?level=2").await;
    let asleep = resident();
    println!("{awake} bytes awake, {updated} after an update, {asleep} asleep");
    assert!(updated < awake + weights / 2 && asleep < updated - weights * 9 / 10);
    post(&server, "/wake_up").await;
    assert_eq!(answer(&server, &request(1, 4)).await, want);
}
