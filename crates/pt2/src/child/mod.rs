//! The child process: loads one package, and runs the batches that the server sends.

mod container;
mod lane;
mod torch;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use rustix::process::{Signal, getpid, set_parent_process_death_signal};

use self::container::Container;
use self::lane::Lane;
use self::torch::Torch;
use crate::protocol::{Channel, LANES, Load, Loaded, Placed, Run};
use crate::{Device, openmp};

/// Runs a package for the parent process, and exits when that process has gone.
pub fn run_child() -> ! {
    if let Err(error) = serve() {
        eprintln!("{error:#}");
    }
    // SAFETY: it takes no pointer. It skips exit handlers, in which a failed GPU's driver may hang.
    unsafe { libc::_exit(1) }
}

fn serve() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    openmp::remove_registration(getpid());
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().context("only a server starts this command")?;
    let mut channel = Channel::new(socket);
    let memory = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // SAFETY: both descriptors are open. What a package prints must not land among the tensors.
    ensure!(unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } >= 0, "dup2 failed");

    let describe = |error: anyhow::Error| format!("{error:#}");
    let (mut runner, loaded) = match Runner::load(&channel.receive()?, &memory) {
        Ok(loaded) => loaded,
        Err(error) => return Ok(channel.send(&Err::<Loaded, _>(describe(error)))?),
    };
    channel.send(&Ok::<_, String>(loaded))?;
    while let Ok(run) = channel.receive() {
        let outputs = runner.run(&run);
        if let (Err(_), Some(gpu)) = (&outputs, &runner.gpu) {
            // After a kernel's fault or failed assertion, only a new process can use the GPU.
            gpu.synchronize().context("the GPU has failed")?;
        }
        channel.send(&outputs.map_err(describe))?;
    }
    Ok(())
}

struct Runner {
    torch: &'static Torch,
    container: Container,
    device: Device,
    gpu: Option<Arc<CudaContext>>,
    lanes: Vec<Lane>,
}

impl Runner {
    fn load(load: &Load, memory: &File) -> Result<(Self, Loaded)> {
        let torch = Torch::load(&load.libtorch, load.device)?;
        let gpu = match load.device {
            Device::Cpu => None,
            Device::Cuda(index) => Some(CudaContext::new(index)?),
        };
        let container = Container::load(torch, load)?;
        let loaded = container.describe()?;
        let lanes = (0..LANES).map(|index| Lane::map(memory, index, gpu.is_some()));
        let lanes = lanes.collect::<io::Result<_>>()?;
        Ok((Self { torch, container, device: load.device, gpu, lanes }, loaded))
    }

    fn run(&mut self, run: &Run) -> Result<Vec<Placed>> {
        let lane = &mut self.lanes[run.lane];
        let mut inputs = Vec::new();
        for placed in &run.inputs {
            let input = lane.view(self.torch, placed)?;
            inputs.push(match self.device {
                Device::Cpu => input,
                gpu => {
                    let copy = self.torch.empty(placed.datatype, &placed.shape, gpu)?;
                    copy.copy_from(&input)?;
                    copy
                }
            });
        }
        let results = self.container.run(inputs)?;
        // An output may be a view of an input, so the outputs get room of their own.
        let mut outputs = Vec::new();
        for &position in &run.outputs {
            let result = results[position].as_ref().context("an output is None")?;
            let previous = outputs.last().or(run.inputs.last());
            let placed = Placed::after(previous, result.datatype()?, result.shape()?)?;
            lane.view(self.torch, &placed)?.copy_from(result)?;
            outputs.push(placed);
        }
        Ok(outputs)
    }
}
