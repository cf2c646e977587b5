//! New weights and sleep, from a folder and from a trainer that is real PyTorch with real NCCL.

use std::env;
use std::path::Path;
use std::process::Stdio;

use baton_conformance::{save_checkpoint, save_partly_trained};
use baton_tests::groups::{Device, Group};
use baton_tests::http::COMPLETIONS;
use baton_tests::models::fixture;
use baton_tests::{Cluster, Process, Server, assert_contains, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

const KEY: &str = "the-admin-key";
const SECRETS: &str = "--admin-key the-admin-key --cluster-token the-token";
const SMALL: &str = "--kv-cache-tokens 16K --max-num-seqs 4 --max-num-batched-tokens 64";

/// NCCL refuses two ranks on one card unless it takes them for two hosts.
fn as_host(name: &str) -> [(&str, &str); 3] {
    [("NCCL_HOSTID", name), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]
}

async fn try_post(server: &Server, path: &str, body: Value) -> (u16, Value) {
    let reply = server.http.post(path).bearer_auth(KEY).json(&body).send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

async fn post(server: &Server, path: &str, body: Value) {
    let (status, report) = try_post(server, path, body).await;
    assert_eq!(status, 200, "{path}: {report}");
}

async fn update(server: &Server, folder: &Path) {
    post(server, "/update_weights_from_disk", json!({"model_path": folder})).await;
}

/// The choices, with their log-probabilities, and the fingerprint.
async fn answer(server: &Server) -> [Value; 2] {
    let request = json!({"prompt": Vec::from_iter(10..50), "max_tokens": 6, "ignore_eos": true,
        "seed": 1, "temperature": 1, "logprobs": 1});
    let mut reply = server.http.call(COMPLETIONS, &request).await;
    ["choices", "system_fingerprint"].map(|field| reply[field].take())
}

async fn serve(model: &Path, flags: &str) -> Server {
    Server::serve(model, &format!("{SMALL} {SECRETS} {flags}")).await
}

async fn fresh_answer(model: &Path) -> [Value; 2] {
    answer(&serve(model, "--device cuda:0").await).await
}

fn checkpoint(model: &Path, step: u8) -> TempDir {
    let folder = TempDir::new().unwrap();
    save_checkpoint(model, folder.path(), step);
    folder
}

async fn check_rounds(server: &Server, model: &Path) {
    let (old, new) = (answer(server).await, checkpoint(model, 1));
    let want = fresh_answer(new.path()).await;
    assert_ne!(old[0], want[0]);
    update(server, new.path()).await;
    assert_eq!(answer(server).await, want);
    for level in [1, 2] {
        post(server, &format!("/sleep?level={level}"), json!({})).await;
        post(server, "/wake_up", json!({})).await;
        assert_eq!(answer(server).await, want, "after level {level}");
    }
    post(server, "/sleep?level=2", json!({})).await;
    update(server, model).await;
    post(server, "/wake_up", json!({})).await;
    assert_eq!(answer(server).await, old);
}

#[tokio::test]
async fn updates_and_sleep_give_a_fresh_starts_answers() {
    let model = fixture("gemma4");
    check_rounds(&serve(&model, "--device cuda:0 --kv-offloading-size 0.1").await, &model).await;
}

#[tokio::test]
async fn a_group_that_shares_experts_takes_updates_and_sleeps() {
    let flags = format!("{SMALL} --cluster-token the-token");
    let group = Group::new(Device::Gpu, "mixtral", 2, &flags).await;
    let _ranks = group.form().await;
    check_rounds(&group.cluster.gateway(2, SECRETS).await, &fixture("mixtral")).await;
}

/// NCCL refuses ranks of different versions, so workers must find the one that came with PyTorch first.
fn path_with_pytorchs_nccl() -> String {
    let script = "import sys, glob; \
        print(*(it for path in sys.path for it in glob.glob(path + '/nvidia/nccl/lib')), sep=':', end=':')";
    let found = std::process::Command::new("python3").args(["-c", script]).output().unwrap().stdout;
    let path = String::from_utf8(found).unwrap() + &env::var("LD_LIBRARY_PATH").unwrap_or_default();
    path.trim_matches(':').into()
}

struct Trainer(Child, Lines<BufReader<ChildStdout>>);

impl Trainer {
    fn start(gateway: &Server) -> Self {
        let mut python = Command::new("python3");
        python.args([
            "-c",
            include_str!("trainer.py"),
            &format!("http://{}", gateway.http.address),
            KEY,
        ]);
        python.envs(as_host("trainer")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = python.kill_on_drop(true).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, answers)
    }

    /// `None` if it has died.
    async fn try_order(&mut self, order: Value) -> Option<(u16, Value)> {
        self.0.stdin.as_mut().unwrap().write_all(format!("{order}\n").as_bytes()).await.unwrap();
        let answer = async {
            loop {
                if let Some(answer) = self.1.next_line().await.unwrap()?.strip_prefix("answer ") {
                    return serde_json::from_str(answer).unwrap();
                }
            }
        };
        Device::Gpu.stage(&format!("the trainer has done {order}"), answer).await
    }

    async fn order(&mut self, order: Value) -> Value {
        let (status, report) = self.try_order(order).await.expect("the trainer has died");
        assert_eq!(status, 200, "{report}");
        report
    }
}

#[tokio::test]
async fn a_trainer_updates_all_workers_over_nccl() {
    let (cluster, model) = (Cluster::start().await, fixture("llama"));
    let worker = async |devices: &str| {
        let flags = format!("--device {devices} {SMALL} --cluster-token the-token");
        let mut command = cluster.worker_command(&model, &flags);
        command.env("LD_LIBRARY_PATH", path_with_pytorchs_nccl());
        Server::ready(Process::spawn(command.envs(as_host(devices)))).await
    };
    let (first, partly) = (checkpoint(&model, 1), TempDir::new().unwrap());
    save_partly_trained(&model, partly.path(), 2, "mlp");
    let (_whole, _sharded) = tokio::join!(worker("cuda:0"), worker("cuda:0,0"));
    let gateway = cluster.gateway(2, SECRETS).await;
    let (mut trainer, mut heir) = (Trainer::start(&gateway), Trainer::start(&gateway));
    let (old, want_first, want_partly) =
        tokio::join!(answer(&gateway), fresh_answer(first.path()), fresh_answer(partly.path()));
    let send = |folder: &Path| json!({"do": "send", "folder": folder});

    // What it leaves out comes from the folder, and later from the transfer before.
    trainer.order(json!({"do": "join", "packing": "cut", "by_store": true})).await;
    let report = trainer.order(json!({"do": "send", "folder": partly.path(), "part": "mlp"})).await;
    assert_eq!(report["workers"].as_array().unwrap().len(), 2, "{report}");
    assert_eq!(answer(&gateway).await, want_partly);
    trainer.order(json!({"do": "send", "folder": model, "part": "mlp", "lists": false})).await;
    assert_eq!(answer(&gateway).await, old);

    post(&gateway, "/sleep?level=2", json!({})).await;
    trainer.order(send(first.path())).await;
    post(&gateway, "/wake_up", json!({})).await;
    assert_eq!(answer(&gateway).await, want_first);

    assert!(
        trainer.try_order(json!({"do": "send", "folder": model, "dies": true})).await.is_none()
    );
    let refusal = eventually("the workers have given the transfer up", async || {
        let (status, report) = try_post(&gateway, "/finish_weight_update", json!({})).await;
        assert_eq!(status, 409, "{report}");
        (!report.to_string().contains("under way")).then_some(report)
    });
    assert_contains(&refusal.await.to_string(), "broke off");
    assert_eq!(answer(&gateway).await, want_first);

    for (packing, folder, want) in [("whole", &*model, &old), ("none", first.path(), &want_first)] {
        heir.order(json!({"do": "join", "packing": packing, "by_store": false})).await;
        heir.order(send(folder)).await;
        assert_eq!(&answer(&gateway).await, want, "packed as {packing}");
    }
    post(&gateway, "/start_weight_update", json!({})).await;
    assert_eq!(try_post(&gateway, "/finish_weight_update", json!({})).await.0, 409);
    post(&gateway, "/shutdown_weight_transfer_engine", json!({})).await;
    post(&gateway, "/sleep?level=2", json!({})).await;
    post(&gateway, "/wake_up", json!({})).await;
    assert_eq!(answer(&gateway).await, want_first);
}
