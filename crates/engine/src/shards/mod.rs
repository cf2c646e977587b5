//! Tensor parallelism: several executors, each with a part of one model, behind one [`Executor`].
//!
//! Every shard has a thread of its own, gets every call, and samples from the same gathered logits.
//! So each keeps its own slots up to date, and the scheduler sees one device.

mod link;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use baton_core::{
    AdapterLimits, BatchExecutionDescriptor, DraftPlan, Placement, StepOutput, StepPlan, TokenId,
    TokenMask,
};

pub use self::link::ShardLink;
use crate::{
    Collective, DeviceError, Executor, ExecutorInfo, ImageEncoder, JoinContext, MemoryPart,
    PageStore, SleepLevel, StagedWeights,
};

type Call<E> = Box<dyn FnOnce(&mut E) + Send>;

struct ShardThread<E> {
    link: ShardLink,
    /// Holds one call, since the next is only made when all shards have ended this one.
    calls: SyncSender<Call<E>>,
    thread: JoinHandle<()>,
}

/// The first shard speaks for all: it has the drafter, the image encoder, the page store, the ticket
/// and the collective.
pub struct ShardedExecutor<E> {
    shards: Vec<ShardThread<E>>,
    info: ExecutorInfo,
    placement: Placement,
    store: Option<Arc<dyn PageStore>>,
    image_encoder: Option<Arc<dyn ImageEncoder>>,
    is_reloadable: bool,
    offloaded_bytes: usize,
    woken_bytes: usize,
    adapter_limits: Option<AdapterLimits>,
    /// After a call that one shard failed, this disconnects once the others have ended it too.
    stragglers: Option<Receiver<()>>,
}

impl<E: Executor + 'static> ShardedExecutor<E> {
    /// Builds `count` shards side by side.
    pub fn new(
        count: usize,
        build: impl Fn(ShardLink) -> Result<E, DeviceError> + Sync,
    ) -> Result<Self, DeviceError> {
        let (links, build) = (ShardLink::all(count), &build);
        let executors: Result<Vec<_>, _> = thread::scope(|scope| {
            let start = |link: &ShardLink| {
                let link = link.clone();
                scope.spawn(move || attempt(&link, || build(link.clone())))
            };
            let builders: Vec<_> = links.iter().map(start).collect();
            builders.into_iter().map(|x| x.join().expect("a panic becomes an error")).collect()
        });
        let executors = executors?;
        let first = &executors[0];
        let (info, placement, store) =
            (first.info().clone(), first.placement(), first.page_store());
        let (image_encoder, is_reloadable) = (first.image_encoder(), first.is_reloadable());
        let offloaded_bytes = executors.iter().map(E::offloaded_bytes).sum();
        let adapter_limits = first.adapter_limits();
        if let Some(other) = executors.iter().find(|x| x.info().numerics != info.numerics) {
            return Err(DeviceError(format!(
                "the shards would not compute alike, since one is {} and another {}; give --device \
                 GPUs of one kind",
                info.numerics,
                other.info().numerics
            )));
        }
        let shards = links.into_iter().zip(executors).map(ShardThread::spawn);
        let shards = shards.collect::<Result<_, _>>()?;
        Ok(Self {
            shards,
            info,
            placement,
            store,
            image_encoder,
            is_reloadable,
            offloaded_bytes,
            woken_bytes: 0,
            adapter_limits,
            stragglers: None,
        })
    }

    /// Makes a call on every shard at once. It returns with the first failure, since a shard that
    /// waits on its device for the failed one may never end.
    pub fn on_each<T: Send + 'static>(
        &mut self,
        call: impl Fn(&mut E) -> Result<T, DeviceError> + Send + Sync + 'static,
    ) -> Result<Vec<T>, DeviceError> {
        self.on_first(self.shards.len(), call)
    }

    fn on_first<T: Send + 'static>(
        &mut self,
        count: usize,
        call: impl Fn(&mut E) -> Result<T, DeviceError> + Send + Sync + 'static,
    ) -> Result<Vec<T>, DeviceError> {
        self.on_numbered(count, move |_, executor| call(executor))
    }

    /// Like [`Self::on_each`], and `call` gets each shard's part of the weights.
    fn with_parts<T: Send + 'static>(
        &mut self,
        weights: StagedWeights,
        call: impl Fn(&mut E, StagedWeights) -> Result<T, DeviceError> + Send + Sync + 'static,
    ) -> Result<Vec<T>, DeviceError> {
        let parts = Mutex::new(Vec::from_iter(weights.0.into_iter().map(Some)));
        self.on_numbered(self.shards.len(), move |index, shard| {
            let part = parts.lock().expect("not poisoned").get_mut(index).and_then(Option::take);
            call(shard, StagedWeights(Vec::from_iter(part)))
        })
    }

    /// Like [`Self::on_first`], and `call` gets each shard's index.
    fn on_numbered<T: Send + 'static>(
        &mut self,
        count: usize,
        call: impl Fn(usize, &mut E) -> Result<T, DeviceError> + Send + Sync + 'static,
    ) -> Result<Vec<T>, DeviceError> {
        if let Some(stragglers) = self.stragglers.take() {
            stragglers.recv().ok();
            self.shards[0].link.reset();
        }
        let (call, (reply, replies)) = (Arc::new(call), mpsc::sync_channel(count));
        let (busy, stragglers) = mpsc::sync_channel(0);
        for ShardThread { link, calls, .. } in &self.shards[..count] {
            let (link, call, reply, busy) =
                (link.clone(), call.clone(), reply.clone(), busy.clone());
            let make_call = move |executor: &mut E| {
                let index = link.shard.index;
                reply.send((index, attempt(&link, || call(index, executor)))).ok();
                drop(busy);
            };
            calls.send(Box::new(make_call)).expect("a shard's thread outlives its calls");
        }
        let results = replies.iter().take(count).map(|(index, result)| Ok((index, result?)));
        let mut results: Vec<_> = results
            .collect::<Result<_, DeviceError>>()
            .inspect_err(|_| self.stragglers = Some(stragglers))?;
        results.sort_by_key(|&(index, _)| index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

/// Tells the other shards of an error or a panic.
fn attempt<T>(
    link: &ShardLink,
    call: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    let panicked = |_| Err(DeviceError("its thread panicked".into()));
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(panicked);
    result.map_err(|error| link.fail(of_shard(link.shard.index, error)))
}

fn of_shard(index: usize, error: DeviceError) -> DeviceError {
    DeviceError(format!("shard {index}: {error}"))
}

impl<E: Send + 'static> ShardThread<E> {
    fn spawn((link, mut executor): (ShardLink, E)) -> Result<Self, DeviceError> {
        let (calls, next) = mpsc::sync_channel::<Call<E>>(1);
        let thread = thread::Builder::new()
            .name(format!("baton-shard-{}", link.shard.index))
            .spawn(move || next.iter().for_each(|call| call(&mut executor)))
            .map_err(|error| DeviceError(format!("cannot start a shard's thread: {error}")))?;
        Ok(Self { link, calls, thread })
    }
}

impl<E> Drop for ShardedExecutor<E> {
    /// Waits until the devices' memory is free, unless a failure may have left a shard stuck.
    fn drop(&mut self) {
        let threads: Vec<_> = self.shards.drain(..).map(|shard| shard.thread).collect();
        if self.stragglers.is_none() {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}

impl<E: Executor + 'static> Executor for ShardedExecutor<E> {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let plan = plan.clone();
        self.on_each(move |shard| shard.forward(&plan, descriptor)).map(drop)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let masks = masks.to_vec();
        self.on_each(move |shard| shard.sample(&masks)).map(drop)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        fn tokens(output: &StepOutput) -> impl Iterator<Item = TokenId> {
            output.rows.iter().flat_map(|row| &row.tokens).map(|token| token.id)
        }
        let mut outputs = self.on_each(E::collect)?;
        match outputs.iter().position(|output| tokens(output).ne(tokens(&outputs[0]))) {
            None => Ok(outputs.swap_remove(0)),
            Some(other) => Err(DeviceError(format!("shards 0 and {other} chose different tokens"))),
        }
    }

    fn draft(&mut self, plan: &DraftPlan) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        let plan = plan.clone();
        Ok(self.on_first(1, move |shard| shard.draft(&plan))?.swap_remove(0))
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        self.on_each(E::check_device).map(drop)
    }

    fn image_encoder(&self) -> Option<Arc<dyn ImageEncoder>> {
        self.image_encoder.clone()
    }

    fn adapter_limits(&self) -> Option<AdapterLimits> {
        self.adapter_limits
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        self.store.clone()
    }

    fn is_reloadable(&self) -> bool {
        self.is_reloadable
    }

    fn check_weights(&mut self, weights: StagedWeights) -> Result<StagedWeights, DeviceError> {
        let parts = self.with_parts(weights, E::check_weights)?;
        Ok(StagedWeights(parts.into_iter().flat_map(|part| part.0).collect()))
    }

    fn replace_weights(&mut self, weights: StagedWeights) -> Result<(), DeviceError> {
        let replace = |it: &mut E, part| it.replace_weights(part).map(|()| it.image_encoder());
        self.image_encoder = self.with_parts(weights, replace)?.swap_remove(0);
        Ok(())
    }

    fn offloaded_bytes(&self) -> usize {
        self.offloaded_bytes
    }

    fn woken_bytes(&self) -> usize {
        self.woken_bytes
    }

    fn sleep(&mut self, level: SleepLevel) -> Result<(), DeviceError> {
        self.woken_bytes = 0;
        let encoders = self.on_each(move |it| it.sleep(level).map(|()| it.image_encoder()));
        self.image_encoder = encoders?.swap_remove(0);
        Ok(())
    }

    /// No shard waits for another to wake, so this hears all of them out, and learns which have woken.
    fn wake(&mut self, part: MemoryPart) -> Result<(), DeviceError> {
        let results = self.on_numbered(self.shards.len(), move |index, shard| {
            let woken = shard.wake(part).map_err(|error| of_shard(index, error));
            Ok(woken.map(|()| shard.offloaded_bytes()))
        })?;
        if part == MemoryPart::Weights {
            self.woken_bytes = results.iter().flatten().sum();
        }
        results.into_iter().try_for_each(|woken| woken.map(drop))
    }

    fn placement(&self) -> Placement {
        self.placement
    }

    fn ticket(&mut self) -> Result<Vec<u8>, DeviceError> {
        Ok(self.on_first(1, E::ticket)?.swap_remove(0))
    }

    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        let context = context.clone();
        Ok(self.on_each(move |shard| shard.join(&context))?.swap_remove(0))
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.on_each(E::leave).map(drop)
    }
}
