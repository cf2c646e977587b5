//! The commands of the README and the guide do what their pages say.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{env, fs};

use baton_testkit::torch;
use baton_tests::models::{SMOL, smol};
use baton_tests::{Server, assert_contains, baton, root, run_client, under};
use serde_json::Value;
use tempfile::TempDir;

use super::{pages, read};

/// Stands on the line above a block that cannot run here, and is followed by the reason.
const NOT_RUN: &str = "<!-- not run: ";
/// A network and a process tree of its own, so that a page has its usual ports, and its servers end
/// with it.
const ALONE: &str = "unshare --user --map-root-user --net --pid --fork --kill-child";

/// These need another Python, so each has a test of its own.
const EXPORT_PAGE: &str = "docs/guide/export-a-model.md";
const RL_PAGE: &str = "docs/guide/train-by-rl.md";
const ADAPTERS_PAGE: &str = "docs/guide/adapters.md";

/// Each other page of the guide that has commands to run, and what they must print.
const GUIDE: &[(&str, &[&str])] = &[
    (
        "get-started",
        &[
            "compiles kernels",
            "ready at http://127.0.0.1:8000/v1",
            "tool_call_parser=\"hermes\"",
            "Paris",
            "Rome",
            "\"text\":",
        ],
    ),
    ("choose-a-model", &[r#""id":"small""#, r#""max_model_len":4096"#]),
    (
        "clients",
        &["Paris", "The model calls weather {'city': ", "is_capital=", r#""turnCount": 2"#, "Rome"],
    ),
    ("agents", &["Paris", "Rome", "Madrid"]),
    ("migrate-from-vllm", &["change nothing here: --async-scheduling", r#""max_model_len":4096"#]),
    ("security", &[r#""object":"list""#, "ready at https://", "Paris"]),
    ("cluster", &["2 of 2 workers ready", "Paris"]),
    ("make-it-faster", &["GOODPUT"]),
    ("troubleshoot", &["1 of 1 worker", "baton_requests_in_flight{model_name="]),
];

/// The blocks of code in this language that can run, joined.
fn code(page: &str, language: &str) -> String {
    let parts: Vec<_> = page.split("```").collect();
    let runs = |prose: &str| !prose.lines().last().is_some_and(|line| line.starts_with(NOT_RUN));
    let blocks = parts.chunks_exact(2).filter(|pair| runs(pair[0]));
    blocks.filter_map(|pair| pair[1].strip_prefix(&format!("{language}\n"))).collect()
}

/// Runs a page's code, with the programs of `first_on_path` if any, and returns what it printed.
async fn run_page(page: &str, first_on_path: Option<&Path>) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("page.py"), code(page, "python")).unwrap();
    fs::write(folder.path().join(".curlrc"), "fail").unwrap();
    symlink(root().join("examples"), folder.path().join("examples")).unwrap();
    let shell = code(page, "sh");
    let script = format!("ip link set lo up; PATH=$(dirname \"$0\"):$PATH\n{shell}python3 page.py");
    let wrapper: Vec<_> = ALONE.split(' ').chain(["bash", "-e", "-c", &script]).collect();
    let mut command = under(&wrapper, &baton([""; 0]));
    command.current_dir(&folder).env("CURL_HOME", folder.path());
    command.env("XDG_STATE_HOME", folder.path()).env("BATON_DEVICE", "cpu");
    command.env("HF_HUB_OFFLINE", "1").env("no_proxy", "localhost,127.0.0.1");
    // PyTorch's threads spin while they wait for each other, and other tests need the cores.
    command.env("OMP_NUM_THREADS", "1");
    if let Some(first) = first_on_path {
        command.env("PATH", format!("{}:{}", first.display(), env::var("PATH").unwrap()));
    }
    run_client(&mut command).await
}

#[tokio::test]
async fn the_commands_of_the_guide_work_as_they_are_written() {
    smol();
    let apart = [EXPORT_PAGE, RL_PAGE, ADAPTERS_PAGE];
    for path in pages("guide").filter(|path| !apart.iter().any(|page| path.ends_with(page))) {
        let (page, name) = (fs::read_to_string(&path).unwrap(), path.file_stem().unwrap());
        let Some((_, wanted)) = GUIDE.iter().find(|(listed, _)| name == *listed) else {
            let all = code(&page, "sh") + &code(&page, "python");
            assert_eq!(all, "", "GUIDE lacks {}", path.display());
            continue;
        };
        let printed = run_page(&page, None).await;
        wanted.iter().for_each(|fragment| assert_contains(&printed, fragment));
    }
}

#[tokio::test]
async fn a_pretrained_model_exported_as_the_guide_shows_gives_eager_results() {
    let printed = run_page(&read(EXPORT_PAGE), Some(&torch::programs())).await;
    assert_contains(&printed, r#""platform":"torch_aoti""#);
    assert_contains(&printed, "The answers are PyTorch's");
}

/// The script itself fails unless rescoring gives each sample's log-probabilities exactly.
#[tokio::test]
async fn the_grpo_loop_of_the_guide_raises_the_reward() {
    smol();
    let printed = run_page(&read(RL_PAGE), Some(&torch::programs())).await;
    let reports = printed.lines().filter_map(|line| Some(&line[line.find(r#"{"step""#)?..]));
    let steps: Vec<Value> = reports.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(steps.len(), 5, "{printed}");
    for step in &steps {
        assert_eq!(step["rescored"], 16);
        // Weights that are one step old are further from the trainer's than this.
        assert!(step["gap_to_pytorch"].as_f64().unwrap() < 1e-3, "{printed}");
    }
    let reward = |step: usize| steps[step]["reward"].as_f64().unwrap();
    assert!(reward(4) > reward(0) + 0.1, "{printed}");
}

#[tokio::test]
async fn an_adapter_trained_as_the_guide_shows_is_served() {
    smol();
    let printed = run_page(&read(ADAPTERS_PAGE), Some(&torch::programs())).await;
    for want in [
        r#""parent":"base""#,
        "pirate: Arr, it be Rome, matey!",
        "base: The capital of Italy is Rome",
        r#"\"pirate\" is unloaded"#,
    ] {
        assert_contains(&printed, want);
    }
}

/// Every request in the README asks for the capital of France.
#[tokio::test]
async fn the_readme_examples_get_sensible_answers() {
    smol();
    let server = Server::serve(SMOL, "").await;
    let (http, grpc) = (server.http.address.to_string(), server.grpc.address.to_string());
    let readme = read("README.md").replace("\\\n", "");
    let blocks = readme.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut lines = blocks.flat_map(str::lines).filter(|line| !line.is_empty());
    assert_eq!(lines.next(), Some("cargo install --locked --path crates/baton"));
    assert_eq!(lines.next().unwrap(), format!("baton serve {SMOL}"));

    let requests: Vec<_> = lines.filter(|line| !line.starts_with("cargo xtask ")).collect();
    assert!(requests.len() >= 3, "{requests:?}");
    for request in requests {
        let request = request.replace("localhost:8000", &http).replace("localhost:8001", &grpc);
        let script = format!("baton() {{ \"$0\" \"$@\"; }}; {request}");
        let mut shell = under(&["sh", "-c", &script], &baton([""; 0]));
        shell.env("no_proxy", "127.0.0.1").env("BATON_URL", &grpc);
        assert_contains(&run_client(&mut shell).await, "Paris");
    }
}
