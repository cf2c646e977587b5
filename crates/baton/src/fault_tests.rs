//! A worker's process whose device fails, and whose driver then hangs in every kind of clean-up.
//! The workers are this test's own binary, since the real one has no way to fail on request.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::Result;
use baton_conformance::{Fixture, Limits};
use baton_core::{BatchExecutionDescriptor, Placement, StepOutput, StepPlan, TokenMask};
use baton_cpu::{CpuExecutor, CpuOptions};
use baton_engine::{DeviceError, Engine, Executor, ExecutorInfo, ShardedExecutor};
use baton_gateway::testing::soon;
use baton_gateway::{Gateway, GenerateRequest, Prompt, Sampling};
use baton_testkit::{EtcdServer, Process, eventually};
use baton_worker::ModelCard;
use clap::Parser;
use futures::StreamExt;
use prometheus_client::registry::Registry;

use crate::cli::{Cli, ModelArgs};
use crate::engine_flags::EngineArgs;

const TEST: &str = "fault_tests::a_device_fault_ends_the_process_and_its_streams_fail_over";
/// A worker's variables: its etcd, the file that fails its device, and how many steps it takes
/// before it waits for that file.
const ETCD: &str = "FAULT_TEST_ETCD";
const TRIGGER: &str = "FAULT_TEST_TRIGGER";
const STEPS: &str = "FAULT_TEST_STEPS";
/// If it is set, the faulty device is the second of two shards, and the first never ends its step.
const SHARDED: &str = "FAULT_TEST_SHARDED";
const CAUSE: &str = "the device fell off the bus";

struct Faulty {
    cpu: CpuExecutor,
    trigger: PathBuf,
    steps_left: u32,
}

impl Executor for Faulty {
    fn info(&self) -> &ExecutorInfo {
        self.cpu.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        of: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        self.cpu.forward(plan, of)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.cpu.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        while self.steps_left == 0 {
            self.check_device()?;
            thread::sleep(Duration::from_millis(10));
        }
        self.steps_left -= 1;
        self.cpu.collect()
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        if self.trigger.exists() { Err(DeviceError(CAUSE.into())) } else { Ok(()) }
    }
}

impl Drop for Faulty {
    fn drop(&mut self) {
        hang();
    }
}

extern "C" fn hang() {
    loop {
        thread::park();
    }
}

fn load(source: &ModelArgs, _: &EngineArgs, _: &[Placement]) -> Result<(Vec<Engine>, ModelCard)> {
    let (model, limits) = (Fixture::tiny("llama").model, Limits::new(2, 32, 64));
    let options = CpuOptions { threads: Some(1.try_into()?), ..CpuOptions::default() };
    let (trigger, steps_left) = (PathBuf::from(env::var(TRIGGER)?), env::var(STEPS)?.parse()?);
    let faulty = |trigger| {
        let cpu = CpuExecutor::new(&model, &limits.executor_config(), &options)?;
        Ok::<_, DeviceError>(Faulty { cpu, trigger, steps_left })
    };
    let engine = if env::var_os(SHARDED).is_some() {
        let triggers = [trigger.with_extension("never"), trigger];
        let shards = ShardedExecutor::new(2, |link| faulty(triggers[link.shard.index].clone()))?;
        limits.engine_over(shards, &model)
    } else {
        limits.engine_over(faulty(trigger)?, &model)
    };
    Ok((vec![engine], crate::card::card(source, &model)))
}

#[allow(unsafe_code)]
fn work(etcd: &str) {
    // SAFETY: the function lives as long as the process, and does not unwind.
    assert_eq!(unsafe { libc::atexit(hang) }, 0);
    let line = format!("baton worker tiny --port 0 --grpc-port 0 --etcd-endpoints {etcd}");
    crate::execute(Cli::parse_from(line.split(' ').chain(["--host", "127.0.0.1"])), load);
}

/// With its gRPC address.
async fn start_worker(
    etcd: &EtcdServer,
    trigger: &Path,
    steps: u32,
    sharded: bool,
) -> (Process, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", TEST, "--nocapture"]).env(ETCD, etcd.url());
    command.envs(sharded.then_some((SHARDED, "1")));
    let mut process = Process::spawn(command.env(TRIGGER, trigger).env(STEPS, steps.to_string()));
    let line = process.wait_for_line("listening").await;
    let address = line.split([' ', '"', '\n']).find_map(|word| word.strip_prefix("grpc="));
    (process, address.unwrap().to_owned())
}

async fn check_death(worker: &mut Process, trigger: &Path, sharded: bool) {
    fs::write(trigger, "").unwrap();
    assert_eq!(worker.wait().await.code(), Some(1));
    let log = worker.log();
    let shard = if sharded { "shard 1: " } else { "" };
    let last_words =
        format!("error: the worker has failed and must be restarted: {shard}{CAUSE}\n");
    assert!(log.contains(&last_words), "{log}");
    assert!(log.lines().any(|line| line.contains("ERROR") && line.contains(CAUSE)), "{log}");
}

async fn fail_one_worker_in_a_step_and_one_at_rest(sharded: bool) {
    let (etcd, folder) = (EtcdServer::start().await, tempfile::tempdir().unwrap());
    let triggers = ["busy", "idle"].map(|name| folder.path().join(name));
    let (mut busy, first) = start_worker(&etcd, &triggers[0], 10, sharded).await;
    let (mut idle, second) = start_worker(&etcd, &triggers[1], u32::MAX, sharded).await;
    let gateway = Gateway::new(&mut Registry::default());
    let request = || GenerateRequest {
        max_tokens: Some(30),
        ignore_eos: true,
        sampling: Sampling { temperature: Some(1.0), seed: Some(7), ..Sampling::default() },
        ..GenerateRequest::new(Prompt::text("Once"))
    };

    gateway.set_workers([first.clone()]);
    eventually("the first worker is linked", async || gateway.is_ready().then_some(())).await;
    let mut stream = gateway.generate(request()).await.unwrap();
    let mut tokens = Vec::new();
    while tokens.len() < 5 {
        tokens.extend(soon(stream.next()).await.unwrap().unwrap().tokens);
    }
    gateway.set_workers([first, second]);
    eventually("both are linked", async || (gateway.workers().len() == 2).then_some(())).await;
    let (rest, ()) =
        tokio::join!(stream.collect_all(), check_death(&mut busy, &triggers[0], sharded));
    tokens.extend(rest.unwrap().tokens);
    let undisturbed = gateway.generate(request()).await.unwrap().collect_all().await.unwrap();
    assert_eq!((tokens.len(), tokens), (30, undisturbed.tokens));

    check_death(&mut idle, &triggers[1], sharded).await;
}

#[test]
fn a_device_fault_ends_the_process_and_its_streams_fail_over() {
    match env::var(ETCD) {
        Ok(etcd) => work(&etcd),
        Err(_) => {
            let runtime = tokio::runtime::Runtime::new().unwrap();
            for sharded in [false, true] {
                runtime.block_on(fail_one_worker_in_a_step_and_one_at_rest(sharded));
            }
        }
    }
}
