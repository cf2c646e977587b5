//! The lines of vLLM's public recipes, run by a shell in which `vllm` is Baton.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use baton_tests::models::{Variant, fixture};
use baton_tests::{Process, assert_contains, baton, run_client, under};
use serde_json::{Value, json};
use tempfile::TempDir;

const RECIPES: &str = include_str!("recipes.txt");
/// A network and a process tree of its own, so that a line has the ports that it names.
const ALONE: &str = "unshare --user --map-root-user --net --pid --fork --kill-child";
/// The settings of the recipes' `OpenAI/GPT-OSS_Hopper.yaml`. Blackwell's has an FP8 cache too.
const HOPPER: &str = "no-enable-prefix-caching: true\nmax-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192\nstream-interval: 20\n";
/// The longest that a line asks for.
const CONTEXT: u32 = 262_144;

/// The lines that are marked with `verb`, each with what follows that.
fn lines(verb: &str) -> Vec<(&'static str, &'static str)> {
    let read = |entry: &'static str| {
        let (heading, line) = entry.trim().split_once('\n')?;
        Some((line, heading.split_once(&format!(" {verb}: "))?.1))
    };
    RECIPES.split("\n\n").filter_map(read).collect()
}

/// Has the files that lines name, apart from the model.
fn workplace() -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("GPT-OSS_Hopper.yaml", HOPPER);
    write("GPT-OSS_Blackwell.yaml", &format!("kv-cache-dtype: fp8\n{HOPPER}"));
    fs::create_dir(folder.path().join("examples")).unwrap();
    write("examples/tool_chat_template_gemma4.jinja", "{{ messages[0].content }}");
    let head = "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3";
    stand_in(&fixture("llama-eagle3"), &folder.path().join(head));
    folder
}

/// A folder that has a model's name is served in place of a download.
fn stand_in(model: &Path, name: &Path) {
    fs::create_dir_all(name.parent().unwrap()).unwrap();
    symlink(model, name).unwrap();
}

fn shell(folder: &TempDir, script: &str) -> Command {
    let script = format!("ip link set lo up; vllm() {{ exec \"$0\" \"$@\"; }}\n{script}");
    let wrapper: Vec<_> = ALONE.split(' ').chain(["bash", "-e", "-c", &script]).collect();
    let mut command = under(&wrapper, &baton([""; 0]));
    command.current_dir(folder).env("XDG_STATE_HOME", folder.path()).env("BATON_DEVICE", "cpu");
    command.env("HF_HUB_OFFLINE", "1").env("YAML_CONFIG", "GPT-OSS_Hopper.yaml");
    command
}

#[tokio::test]
async fn twenty_lines_serve_with_only_the_command_changed() {
    let lines = lines("serves");
    assert!(lines.len() >= 20, "{lines:?}");
    for (line, family) in lines {
        let (folder, model) = (workplace(), Variant::of(fixture(family)));
        model.edit("config.json", |config: &mut Value| {
            let text =
                if config["text_config"].is_object() { &mut config["text_config"] } else { config };
            text["max_position_embeddings"] = CONTEXT.into();
        });
        let name = line.split(' ').nth(2).unwrap();
        stand_in(model.as_ref(), &folder.path().join(name));
        let body = json!({"model": name, "prompt": "Hi", "max_tokens": 4, "ignore_eos": true});
        let script = format!(
            "{line} &
            ask() {{ curl --silent --fail --noproxy '*' \"$@\"; }}
            until ask localhost:8000/ready; do kill -0 $!; sleep 0.05; done
            ask localhost:8000/v1/completions -H Content-Type:application/json -d '{body}'"
        );
        assert_contains(
            &run_client(&mut shell(&folder, &script)).await,
            r#""completion_tokens":4"#,
        );
    }
}

/// A line that needs a GPU gets that far only once all its flags have been accepted.
#[tokio::test]
async fn a_line_that_cannot_be_served_here_stops_with_the_reason() {
    let (lines, folder) = (lines("stops"), workplace());
    assert!(!lines.is_empty());
    for (line, reason) in lines {
        let mut process = Process::spawn(&mut shell(&folder, line));
        assert!(!process.wait().await.success(), "{line}");
        assert_contains(&process.log(), reason);
    }
}
