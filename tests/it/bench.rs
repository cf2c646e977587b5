//! `baton bench` against real servers.

use std::fs;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use baton_tests::models::{fixture, tiny};
use baton_tests::{Cluster, Port, Process, Server, assert_contains, baton, run_client};
use serde_json::{Value, json};
use tempfile::TempDir;

/// So that what is measured does not depend on the machine's speed.
const COUNTED: &str = "--warmup 0 --requests 6 --output-tokens 4";

/// Runs in `folder` with `flags` split at spaces, and gives the runs of its report.
async fn bench(folder: &Path, name: &str, flags: &str) -> Vec<Value> {
    let mut command = baton(["bench", "--json", name].into_iter().chain(flags.split_whitespace()));
    assert_contains(&run_client(command.current_dir(folder)).await, "GOODPUT");
    let report: Value = serde_json::from_slice(&fs::read(folder.join(name)).unwrap()).unwrap();
    report["runs"].as_array().unwrap().clone()
}

/// Completed requests, and their output, prompt and cached tokens.
fn counts(level: &Value) -> [u64; 4] {
    ["completed", "output_tokens", "prompt_tokens", "cached_tokens"]
        .map(|name| level["tally"][name].as_u64().unwrap())
}

#[tokio::test]
async fn every_api_and_format_is_measured_and_token_ids_give_exact_counts() {
    let (server, folder) =
        (Server::serve(tiny(), "--api-key secret").await, TempDir::new().unwrap());
    let grpc = format!("--url {}", server.grpc.address);
    let openai = format!("--api openai --vocab-size 320 --url http://{}/v1/", server.http.address);
    for target in [&grpc, &openai] {
        for format in ["tokens", "text", "chat"] {
            let flags = format!(
                "{target} --api-key secret {COUNTED} --prompt-format {format} --concurrency 1 \
                 --turns 3 --prompt-tokens 33 --turn-tokens 12"
            );
            let [completed, output, prompt, cached] =
                counts(&bench(folder.path(), "run.json", &flags).await[0]["levels"][0]);
            assert_eq!((completed, output), (6, 24), "{flags}");
            assert!(cached > prompt / 3, "{flags}");
            if format == "tokens" {
                assert_eq!((prompt, cached), (2 * (33 + 49 + 65), 2 * (32 + 48)));
            }
        }
    }
}

#[tokio::test]
async fn named_workloads_do_a_fixed_amount_of_work_on_prompts_of_their_own() {
    let (server, folder) = (Server::serve(tiny(), "").await, TempDir::new().unwrap());
    let flags = format!("--url {} --workload single,single --label a --wait 1m", server.name());
    let runs = bench(folder.path(), "run.json", &flags).await;
    assert_eq!((runs.len(), &runs[0]["label"]), (2, &"a: single".into()));
    for run in runs {
        assert_eq!(counts(&run["levels"][0]), [4, 4 * 256, 4 * 128, 0]);
    }
}

#[tokio::test]
async fn named_workloads_take_other_sizes_and_their_options_reach_the_server_over_both_apis() {
    let (server, folder) = (Server::serve(tiny(), "").await, TempDir::new().unwrap());
    let grpc = format!("--url {}", server.grpc.address);
    let openai = format!("--api openai --vocab-size 320 --url {}", server.http.address);
    let lengths = "--prompt-tokens 8 --output-tokens 4";
    let turns = "--turns 3 --turn-tokens 4 --think-time 1ms --goal-ttft 1h --goal-tpot 1h";
    for target in [&grpc, &openai] {
        // The load, and then the requests with their output and prompt tokens.
        for (name, flags, load, want) in [
            ("schema", "--concurrency 1", json!({"clients": 1}), [3, 3 * 4, 3 * 8]),
            ("parallel", "--concurrency 1", json!({"clients": 1}), [2, 2 * 8 * 4, 2 * 8]),
            ("parallel", "--concurrency 1 --n 3", json!({"clients": 1}), [2, 2 * 3 * 4, 2 * 8]),
            (
                "shared-prefix",
                "--concurrency 2 --prefix-tokens 32",
                json!({"clients": 2}),
                [8, 8 * 4, 8 * 40],
            ),
            (
                "agents",
                &format!("{turns} --rate 99 --conversations 5"),
                json!({"rate": 99.0}),
                [15, 15 * 4, 5 * 48],
            ),
            (
                "tiers",
                &format!("{turns} --working-set-tokens 50"),
                json!({"clients": 2}),
                [30, 30 * 4, 10 * 48],
            ),
        ] {
            let flags = format!("{target} --label a --workload {name} {lengths} {flags}");
            let run = &bench(folder.path(), "run.json", &flags).await[0];
            let level = &run["levels"][0];
            assert_eq!(
                (&run["label"], &level["load"]),
                (&json!(format!("a: {name}, resized")), &load)
            );
            assert_eq!(counts(level)[..3], want, "{flags}: {}", level["tally"]["errors"]);
            assert_eq!(level["tally"]["good"], want[0]);
        }
    }
}

#[tokio::test]
async fn conversations_ask_for_each_adapter_in_turn() {
    let modules = ["llama", "llama-attention"]
        .map(|name| format!("--lora-modules {name}={}", fixture("adapters").join(name).display()));
    let flags = format!("--enable-lora {} --served-model-name base", modules.join(" "));
    let (server, folder) = (Server::serve(tiny(), &flags).await, TempDir::new().unwrap());
    let grpc = format!("--url {} --prefix-tokens 32", server.grpc.address);
    let openai =
        format!("--api openai --vocab-size 99 --url {} --prefix-tokens 32", server.http.address);
    for target in [&grpc, &openai] {
        let flags = format!(
            "{target} {COUNTED} --concurrency 1 --prompt-tokens 8 --lora-modules llama base llama-attention"
        );
        let [completed, _, _, cached] =
            counts(&bench(folder.path(), "run.json", &flags).await[0]["levels"][0]);
        // Each name has to compute the shared prefix for itself.
        assert_eq!((completed, cached), (6, 3 * 32), "{flags}");
    }
}

#[tokio::test]
async fn embeddings_are_counted_by_their_prompts() {
    let server = Server::serve(fixture("pooling/roberta"), "").await;
    let folder = TempDir::new().unwrap();
    let grpc = format!("--url {}", server.grpc.address);
    let openai = format!("--api openai --vocab-size 100 --url {}", server.http.address);
    for target in [&grpc, &openai] {
        let flags = format!("{target} --workload embed --concurrency 1 --conversations 3");
        let tokens = format!("{flags} --prompt-tokens 7");
        let level = &bench(folder.path(), "run.json", &tokens).await[0]["levels"][0];
        assert_eq!(counts(level), [3, 0, 3 * 32 * 7, 0], "{}", level["tally"]["errors"]);
        assert!(level["per_second"]["prompt_tokens"].as_f64().unwrap() > 0.0);

        let texts = format!("{flags} --prompt-tokens 1-4 --prompt-format text --embed 5");
        let level = &bench(folder.path(), "run.json", &texts).await[0]["levels"][0];
        assert_eq!(level["tally"]["vectors"], 3 * 5);
    }
}

#[tokio::test]
async fn each_conversation_has_an_image_of_its_own() {
    let server = Server::serve(fixture("images/smolvlm"), "").await;
    let folder = TempDir::new().unwrap();
    let grpc = format!("--url {}", server.grpc.address);
    let openai = format!("--api openai --vocab-size 320 --url {}", server.http.address);
    let mut totals = Vec::new();
    for (target, content) in
        [(&grpc, "--prompt-format chat"), (&grpc, "--image 90x50"), (&openai, "--image 90x50")]
    {
        let flags = format!(
            "{target} {COUNTED} {content} --concurrency 1 --prefix-tokens 16 --prompt-tokens 1"
        );
        totals.push(counts(&bench(folder.path(), "run.json", &flags).await[0]["levels"][0]));
    }
    let [.., text_tokens, text_cached] = totals[0];
    for [completed, _, prompt_tokens, cached] in &totals[1..] {
        assert_eq!(*completed, 6);
        // The prefix follows the image, so it is no longer shared.
        assert!(*prompt_tokens > text_tokens + 6 * 16 && *cached < text_cached / 2, "{totals:?}");
    }
}

#[tokio::test]
async fn a_file_of_prompts_is_sent_in_turn_and_the_servers_drafts_are_counted() {
    let drafter = r#"--speculative-config {"method":"ngram","adaptive":false}"#;
    let (server, folder) = (Server::serve(tiny(), drafter).await, TempDir::new().unwrap());
    fs::write(folder.path().join("prompts.json"), "\u{feff}[[9, 9, 9], [9, 9, 9, 9]]\r\n").unwrap();
    let flags = format!(
        "--api openai --url {0} --metrics {0} --prompts prompts.json --warmup 0 --requests 3 \
         --concurrency 1 --output-tokens 16 --extra-body {1}",
        server.http.address, r#"{"logit_bias":{"9":100}}"#
    );
    let level = &bench(folder.path(), "run.json", &flags).await[0]["levels"][0];
    assert_eq!(counts(level)[..3], [3, 3 * 16, 3 + 4 + 3]);
    let count = |name| level["counters"][name].as_f64().unwrap();
    assert!(count("drafts") >= 3.0 && count("accepted_tokens") == count("draft_tokens"), "{level}");
}

#[tokio::test]
async fn sessions_and_an_open_loop_go_through_two_gateways() {
    let (cluster, folder) = (Cluster::start().await, TempDir::new().unwrap());
    let _worker = cluster.worker(tiny(), "").await;
    let gateways = [cluster.gateway(1, "").await, cluster.gateway(1, "").await];
    let target = format!("--url {},{} {COUNTED}", gateways[0].name(), gateways[1].name());

    let flags = format!(
        "{target} --sessions --concurrency 1 --turns 3 --prompt-tokens 33 --turn-tokens 12"
    );
    let run = &bench(folder.path(), "sessions.json", &flags).await[0];
    assert_eq!(counts(&run["levels"][0])[..3], [6, 24, 2 * (33 + 49 + 65)]);

    let flags = format!("{target} --rate 50,100 --prompt-tokens 8 --goal-ttft 1h");
    let run = &bench(folder.path(), "open.json", &flags).await[0];
    for (level, rate) in [(0, 50.0), (1, 100.0)] {
        let level = &run["levels"][level];
        assert_eq!((&level["load"]["rate"], &level["tally"]["good"]), (&rate.into(), &6.into()));
    }
    for gateway in &gateways {
        // Of 22 requests, four of them the small first ones.
        let served = gateway.http.metric("baton_time_to_first_token_seconds_count").await;
        assert!((7.0..=15.0).contains(&served), "{served}");
    }
}

#[tokio::test]
async fn reports_of_several_machines_and_servers_merge_into_one_page() {
    let (server, folder) = (Server::serve(tiny(), "").await, TempDir::new().unwrap());
    let flags = format!("--url {} {COUNTED} --prompt-tokens 8 --concurrency 2", server.name());
    let run = bench(folder.path(), "a.json", &format!("{flags} --label a --seed 1")).await;
    bench(folder.path(), "b.json", &format!("{flags} --label <b>")).await;
    let first = fs::read_to_string(folder.path().join("a.json")).unwrap();
    fs::write(folder.path().join("twin.json"), first.replace(r#""seeds":[1]"#, r#""seeds":[2]"#))
        .unwrap();

    let runs =
        bench(folder.path(), "all.json", "--merge a.json twin.json b.json --html all.html").await;
    assert_eq!((runs.len(), &runs[0]["levels"][0]["load"]["clients"]), (2, &4.into()));
    assert_eq!(counts(&runs[0]["levels"][0]), counts(&run[0]["levels"][0]).map(|count| 2 * count));
    let page = fs::read_to_string(folder.path().join("all.html")).unwrap();
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>"));
}

#[tokio::test]
async fn a_mistake_is_named_before_any_load_is_sent() {
    let (server, closed) = (Server::serve(tiny(), "--api-key secret").await, Port::reserve());
    let (grpc, http) = (server.grpc.address, server.http.address);
    let earlier = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - 60;
    for (flags, want) in [
        (format!("{}", closed.address()), "cannot connect"),
        (format!("{http}"), "--api openai"),
        (format!("{grpc} --api openai"), "HTTP port"),
        (format!("{grpc} --api-key wrong"), "Unauthenticated"),
        (format!("{http} --api openai --api-key wrong"), "HTTP 401"),
        (format!("{http} --api openai"), "--vocab-size"),
        (format!("{http} --api openai --sessions"), "--api grpc"),
        (format!("{grpc} --model other"), "NotFound"),
        (format!("{grpc} --turns 100"), "the context holds 8192"),
        (format!("{grpc} --workload few,documents"), "leave documents out"),
        (format!("{grpc} --workload few,agents --prompt-tokens 8"), "run agents on its own"),
        (format!("{grpc} --workload few --conversations 7"), "must be at least 8"),
        (format!("{grpc} --extra-body {{}}"), "--api openai"),
        (format!("{grpc} --start-at {earlier}"), "--start-at was"),
        (format!("{grpc} --json missing/run.json"), "existing folder"),
        (format!("{grpc} --merge Cargo.toml"), "not written by"),
    ] {
        let mut command = baton(["bench", "--url"].into_iter().chain(flags.split(' ')));
        let mut client = Process::spawn(command.env("BATON_API_KEY", "secret"));
        assert!(!client.wait().await.success());
        assert_contains(&client.log(), want);
    }
}
