//! A cluster on this machine, to try things on.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::{available_parallelism, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, value_parser};

use crate::shell::{command, run, target_dir};
use crate::tools;

/// Not etcd's usual ones, which the machine's own etcd may have.
const ETCD_CLIENT_PORT: u16 = 23790;
const ETCD_PEER_PORT: u16 = 23800;
/// Each process takes the next two ports, for HTTP and gRPC.
const FIRST_GATEWAY_PORT: u16 = 8000;
const FIRST_WORKER_PORT: u16 = 8100;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Options {
    /// A folder, or a name on the Hugging Face Hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=50))]
    workers: u16,
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=50))]
    gateways: u16,
    /// The `baton` to run [default: a fresh release build]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// More flags for each worker; unless they say otherwise, it runs on the CPU
    #[arg(last = true)]
    worker_flags: Vec<OsString>,
}

/// Runs until Ctrl-C, which the terminal sends to every process of the cluster.
pub fn start(options: Options) -> Result<()> {
    let etcd = tools::program("etcd")?;
    let baton = options.binary.clone().map_or_else(build, Ok)?;
    let gateways = || (0..options.gateways).map(|index| (index, FIRST_GATEWAY_PORT + 2 * index));
    let workers = || (0..options.workers).map(|index| (index, FIRST_WORKER_PORT + 2 * index));
    let ports = gateways().chain(workers()).flat_map(|(_, port)| [port, port + 1]);
    for port in ports.chain([ETCD_CLIENT_PORT, ETCD_PEER_PORT]) {
        TcpListener::bind(("127.0.0.1", port))
            .with_context(|| format!("port {port} is taken; is a cluster running already?"))?;
    }

    let mut cluster = Processes::new(target_dir()?.join("cluster"))?;
    cluster.spawn("etcd".into(), ETCD_CLIENT_PORT, &mut etcd_command(&etcd, &cluster.folder))?;
    let threads = (available_parallelism()?.get() / usize::from(options.workers)).max(1);
    for (index, port) in workers() {
        let mut worker = member_command(&baton, "worker", port);
        worker.env("BATON_DEVICE", "cpu").env("BATON_THREADS", threads.to_string());
        worker.arg(&options.model).args(&options.worker_flags);
        cluster.spawn(format!("worker-{index}"), port, &mut worker)?;
    }
    for (index, port) in gateways() {
        let mut gateway = member_command(&baton, "gateway", port);
        cluster.spawn(format!("gateway-{index}"), port, &mut gateway)?;
    }

    println!("\n{}", wait_until_ready(&mut cluster, &baton, options.workers)?);
    println!("Kill any process by its pid to see the rest carry on. Ctrl-C stops them all.");
    while !cluster.children.is_empty() {
        cluster.next_exit()?.inspect(|exit| println!("{exit}"));
        sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    run(command("cargo").args(["build", "--release", "--package", "baton"]))?;
    Ok(target_dir()?.join("release/baton"))
}

fn url(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

fn etcd_command(program: &Path, folder: &Path) -> Command {
    let (client, peer) = (url(ETCD_CLIENT_PORT), url(ETCD_PEER_PORT));
    let mut etcd = Command::new(program);
    etcd.arg("--data-dir").arg(folder.join("etcd"));
    etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
    etcd.args(["--listen-peer-urls", &peer, "--auto-compaction-retention", "5m"]);
    etcd
}

fn member_command(baton: &Path, role: &str, port: u16) -> Command {
    let mut member = Command::new(baton);
    member.args([role, "--etcd-endpoints", &url(ETCD_CLIENT_PORT)]);
    member.args(["--port", &port.to_string(), "--grpc-port", &(port + 1).to_string()]);
    member
}

/// Returns the first status table in which every worker is ready.
fn wait_until_ready(cluster: &mut Processes, baton: &Path, workers: u16) -> Result<String> {
    loop {
        if let Some(exit) = cluster.next_exit()? {
            bail!(exit);
        }
        let gateway = url(FIRST_GATEWAY_PORT + 1);
        let table = Command::new(baton).args(["status", "--url", &gateway]).output()?.stdout;
        let table = String::from_utf8(table)?;
        if table.contains(&format!(": {workers} of {workers} workers ready")) {
            return Ok(table);
        }
        sleep(POLL_INTERVAL);
    }
}

/// Killed when dropped, so that a start that fails leaves nothing running.
struct Processes {
    /// For the logs, and etcd's data.
    folder: PathBuf,
    children: Vec<(String, Child)>,
}

impl Processes {
    /// Empties `folder`.
    fn new(folder: PathBuf) -> Result<Self> {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, children: Vec::new() })
    }

    fn log(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.log"))
    }

    fn spawn(&mut self, name: String, port: u16, command: &mut Command) -> Result<()> {
        let path = self.log(&name);
        let log = File::create(&path)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        println!("{name:<10} pid {:<7} {:<22} {}", child.id(), url(port), path.display());
        self.children.push((name, child));
        Ok(())
    }

    /// Forgets one process that has exited, and says how it did.
    fn next_exit(&mut self) -> Result<Option<String>> {
        for index in 0..self.children.len() {
            if let Some(status) = self.children[index].1.try_wait()? {
                let (name, _) = self.children.remove(index);
                let log = self.log(&name);
                return Ok(Some(format!("{name} has exited ({status}); see {}", log.display())));
            }
        }
        Ok(None)
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for (_, child) in &mut self.children {
            // It fails only if the process is gone already.
            child.kill().ok();
        }
    }
}
