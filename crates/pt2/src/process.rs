//! The server's side of a child process. Every call here blocks.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use memmap2::MmapMut;
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{Channel, LANE_BYTES, LANES, Load, Loaded, Placed, Run, map_lane};
use crate::{CallSpec, DataType, Device, Package, Tensor, openmp};

/// A child that takes longer than this to load or to run a batch is killed.
const STALL_LIMIT: Duration = Duration::from_secs(300);
/// How much is logged of what a child prints during one batch.
const PRINTED_BYTES_MAX: usize = 4096;

/// How to start a child.
#[derive(Clone)]
pub struct Launch {
    /// For the log, and for the list of processes.
    pub name: String,
    /// With these, this program calls [`run_child`](crate::run_child). The name follows them.
    pub arguments: Vec<OsString>,
    pub libtorch: PathBuf,
    pub device: Device,
    /// Without a number, torch chooses.
    pub threads: Option<usize>,
}

/// A child that has loaded a package. It is killed when this is dropped, and when the thread that
/// started it ends.
pub struct Process {
    name: String,
    pid: Pid,
    child: Mutex<Child>,
    channel: Mutex<Channel>,
    /// The child's standard error.
    printed: File,
    ending: OnceLock<String>,
}

/// A way to run batches on a [`Process`], which takes those of its lanes in turn.
pub struct Lane {
    process: Arc<Process>,
    index: usize,
    memory: MmapMut,
}

/// A tensor whose bytes are those of `parts`, one after another.
pub struct Input {
    pub datatype: DataType,
    pub shape: Vec<usize>,
    pub parts: Vec<Bytes>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub input: Duration,
    pub infer: Duration,
    pub output: Duration,
}

impl Timings {
    pub fn total(self) -> Duration {
        self.input + self.infer + self.output
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    /// The process can run further batches.
    #[error("{0}")]
    Failed(String),
    #[error("the model's process {0}")]
    Ended(String),
}

impl Process {
    pub fn start(package: &Package, launch: &Launch) -> Result<(Arc<Self>, Vec<Lane>, CallSpec)> {
        package.check_device(launch.device)?;
        let memory = File::from(memfd_create("tensors", MemfdFlags::CLOEXEC)?);
        memory.set_len((LANES * LANE_BYTES) as u64)?;
        let process = Arc::new(Self::spawn(launch, &memory).context("cannot start a process")?);
        let load = Load {
            libtorch: launch.libtorch.clone(),
            library: package.library.clone(),
            weights: package.weights.clone(),
            kernels: package.folder().to_owned(),
            device: launch.device,
        };
        let (loaded, _): (Loaded, _) = process.ask(&load)?;
        let spec = CallSpec::parse(&loaded.input_spec, &loaded.output_spec)?;
        ensure!(
            (spec.inputs.len(), spec.outputs.len()) == (loaded.input_count, loaded.output_count),
            "some of the model's arguments or results are not tensors; export it without them"
        );
        let lane = |index| {
            let memory = map_lane(&memory, index).context("cannot map memory for its tensors")?;
            Ok(Lane { process: process.clone(), index, memory })
        };
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        Ok((process, lanes, spec))
    }

    fn spawn(launch: &Launch, memory: &File) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(STALL_LIMIT))?;
        let printed = File::from(memfd_create("printed", MemfdFlags::CLOEXEC)?);
        fcntl_setfl(&printed, OFlags::APPEND)?;
        // This path leads to the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("baton").args(&launch.arguments).arg(&launch.name);
        // In a group of its own it does not get Ctrl-C, so the server can finish its requests.
        command.process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(memory.try_clone()?);
        command.stderr(printed.try_clone()?);
        if let Some(threads) = launch.threads {
            command
                .envs(["OMP_NUM_THREADS", "MKL_NUM_THREADS"].map(|it| (it, threads.to_string())));
        }
        let child = command.spawn()?;
        Ok(Self {
            name: launch.name.clone(),
            pid: Pid::from_child(&child),
            child: Mutex::new(child),
            channel: Mutex::new(Channel::new(ours)),
            printed,
            ending: OnceLock::new(),
        })
    }

    /// Waits for the process to end, and says how it did, as in "crashed (signal: 9)".
    pub fn wait(&self) -> &str {
        self.ending.get_or_init(|| {
            // This leaves `child` unlocked, so that another thread can kill it meanwhile.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            retry_on_intr(|| waitid(WaitId::Pid(self.pid), options)).ok();
            openmp::remove_registration(self.pid);
            let status = self.child.lock().unwrap().wait();
            self.log_printed();
            match status {
                Ok(status) if status.signal() == Some(libc::SIGILL) => {
                    "crashed on an instruction that this processor lacks".into()
                }
                Ok(status) => format!("crashed ({status})"),
                Err(error) => format!("was lost ({error})"),
            }
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ending.get().is_some()
    }

    pub fn kill(&self) {
        self.child.lock().unwrap().kill().ok();
    }

    /// Returns the answer, and how long the child took over it.
    fn ask<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
    ) -> Result<(T, Duration), RunError> {
        let mut channel = self.channel.lock().unwrap();
        let began = Instant::now();
        let answer = channel.send(message).and_then(|()| channel.receive::<Result<T, String>>());
        let answer = answer.map_err(|error| {
            self.kill();
            let ending = self.wait();
            RunError::Ended(match error.kind() {
                io::ErrorKind::WouldBlock => format!("hung for {STALL_LIMIT:?}, and was killed"),
                _ => ending.to_owned(),
            })
        })?;
        // torch's C interface returns only a code, and prints the reason.
        match (answer, self.log_printed().lines().next()) {
            (Ok(answer), _) => Ok((answer, began.elapsed())),
            (Err(what), Some(why)) => Err(RunError::Failed(format!("{what}: {why}"))),
            (Err(what), None) => Err(RunError::Failed(what)),
        }
    }

    /// Logs and returns what the child has printed since the last call.
    fn log_printed(&self) -> String {
        let mut bytes = [0; PRINTED_BYTES_MAX];
        let length = self.printed.read_at(&mut bytes, 0).unwrap_or(0);
        let printed = String::from_utf8_lossy(&bytes[..length]).trim().to_owned();
        if length > 0 {
            self.printed.set_len(0).ok();
            tracing::warn!(model = self.name, ?printed, "a package printed a message");
        }
        printed
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}

impl Lane {
    /// Runs the package on all of its `inputs`, and returns the outputs at these positions.
    pub fn run(
        &mut self,
        inputs: Vec<Input>,
        outputs: &[usize],
    ) -> Result<(Vec<Tensor>, Timings), RunError> {
        let failed = |error: anyhow::Error| RunError::Failed(error.to_string());
        let began = Instant::now();
        let inputs = self.write(inputs).map_err(failed)?;
        let input = began.elapsed();
        let run = Run { lane: self.index, inputs, outputs: outputs.to_vec() };
        let (placed, infer): (Vec<Placed>, _) = self.process.ask(&run)?;
        let began = Instant::now();
        let tensors = placed.into_iter().map(|it| self.read(it)).collect::<Result<_>>();
        Ok((tensors.map_err(failed)?, Timings { input, infer, output: began.elapsed() }))
    }

    fn write(&mut self, inputs: Vec<Input>) -> Result<Vec<Placed>> {
        let mut all = Vec::new();
        for Input { datatype, shape, parts } in inputs {
            let placed = Placed::after(all.last(), datatype, shape)?;
            let mut rest = &mut self.memory[placed.bytes.clone()];
            for part in parts {
                rest.split_off_mut(..part.len()).expect("the parts fit").copy_from_slice(&part);
            }
            assert!(rest.is_empty(), "the parts fill the tensor");
            all.push(placed);
        }
        Ok(all)
    }

    fn read(&self, Placed { datatype, shape, bytes }: Placed) -> Result<Tensor> {
        let data =
            self.memory.get(bytes).filter(|it| Some(it.len()) == datatype.tensor_bytes(&shape));
        let data = data.ok_or_else(|| anyhow!("the model's process misplaced an output"))?;
        Ok(Tensor { datatype, shape, data: Bytes::copy_from_slice(data) })
    }
}
