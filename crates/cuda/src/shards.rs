//! One model over several GPUs: which sizes work, and how the shards reach each other.

use std::sync::Mutex;

use baton_engine::{DeviceError, ExecutorConfig, ShardLink, ShardedExecutor};
use baton_model::{DraftModel, Model};
use rayon::prelude::*;

use crate::{
    CudaError, CudaExecutor, CudaOptions,
    collective::{self, Transport},
    error::Result,
    executor::Seat,
    fit,
    runtime::{Gpu, Stream},
};

impl CudaExecutor {
    /// With a shard on each GPU of `ordinals`, which take the place of the one in `options`. A GPU may be
    /// named more than once.
    pub fn sharded(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CudaOptions,
        ordinals: &[usize],
    ) -> Result<ShardedExecutor<Self>, DeviceError> {
        let (transport, streams) = connections(ordinals, options)?;
        fit::check(model, config, options, ordinals)?;
        let streams = Vec::from_iter(streams.into_iter().map(|stream| Mutex::new(Some(stream))));
        ShardedExecutor::new(ordinals.len(), |link: ShardLink| {
            let ordinal = ordinals[link.shard.index];
            let sharers = ordinals.iter().filter(|&&other| other == ordinal).count();
            let options = CudaOptions {
                ordinal,
                memory_utilization: options.memory_utilization / sharers as f64,
                // On a shared GPU, a kernel that started early would hold the multiprocessors that
                // the other shards need. NCCL's launches take no part in dependent launch.
                dependent_launch: options.dependent_launch
                    && matches!(transport, Transport::PeerMemory),
                ..options.clone()
            };
            let stream = streams[link.shard.index].lock().ok().and_then(|mut own| own.take());
            let stream = stream.expect("each shard is built once");
            let seat = Seat { link, transport, ordinals: ordinals.into(), stream };
            Ok(Self::in_seat(model, drafter, config, &options, seat)?)
        })
    }
}

/// The shards' streams are made one after another, so that those on one GPU get different queues of it.
fn connections(ordinals: &[usize], options: &CudaOptions) -> Result<(Transport, Vec<Stream>)> {
    let gpus =
        ordinals.par_iter().map(|&ordinal| Gpu::open(ordinal)).collect::<Result<Vec<_>>>()?;
    let stream = |gpu: &Gpu| gpu.bind().and_then(|()| Stream::new(gpu));
    let streams = gpus.iter().map(stream).collect::<Result<Vec<_>>>()?;
    let mut peer_memory = options.peer_memory;
    for (one, other) in gpus.iter().flat_map(|one| gpus.iter().map(move |other| (one, other))) {
        peer_memory &= one.can_access(other)?;
    }
    let shares_a_gpu =
        (1..ordinals.len()).any(|index| ordinals[..index].contains(&ordinals[index]));
    let (transport, name) = match (peer_memory, shares_a_gpu) {
        (true, false) => (Transport::PeerMemory, "peer memory"),
        (true, true) => (Transport::SharedGpu, "the memory of a GPU that they share"),
        (false, false) => (Transport::Nccl(collective::new_id()?), "NCCL"),
        (false, true) => {
            return Err(CudaError::Unavailable(
                "these shards would exchange by NCCL, which needs a GPU for each; name each GPU once \
                 in --device, or leave out --disable-custom-all-reduce"
                    .into(),
            ));
        }
    };
    tracing::info!("{} shards exchange by {name}", ordinals.len());
    Ok((transport, streams))
}
