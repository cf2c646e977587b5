//! New weights and sleep, which move no memory and keep the graphs.

use std::{any::Any, sync::Arc, thread, time::Instant};

use baton_engine::{DeviceError, MemoryPart, SleepLevel, StagedWeights};
use baton_model::{DraftModel, Model};

use super::CudaExecutor;
use crate::{
    CudaError,
    error::Result,
    parts::{Parts, Site},
    runtime::Loader,
};

/// All shards share one.
struct Staged {
    model: Model,
    drafter: Option<DraftModel>,
}

/// For an executor with so many `shards`. It reads the tensors only as it takes them, so they should
/// have been copied into memory.
pub fn stage_weights(model: &Model, drafter: Option<&DraftModel>, shards: usize) -> StagedWeights {
    let staged = Arc::new(Staged { model: model.clone(), drafter: drafter.cloned() });
    StagedWeights((0..shards).map(|_| Box::new(staged.clone()) as Box<dyn Any + Send>).collect())
}

fn own(weights: &StagedWeights) -> Result<&Staged, DeviceError> {
    let own = if let [own] = &weights.0[..] { own.downcast_ref::<Arc<Staged>>() } else { None };
    Ok(own.ok_or_else(|| DeviceError("the weights were staged for another executor".into()))?)
}

impl CudaExecutor {
    fn parts(&self, loader: &Loader, Staged { model, drafter }: &Staged) -> Result<Parts> {
        let Self { stream, limits, options, link, .. } = self;
        let (config, shard, copies) = (&limits.config, link.shard, self.copies);
        let site = Site { loader, stream, config, options, shard, copies };
        Parts::new(site, model, drafter.as_ref())
    }

    pub(super) fn rehearse(&self, weights: &StagedWeights) -> Result<()> {
        let (staged, gpu) = (own(weights)?, self.stream.gpu());
        gpu.bind()?;
        let parts = self.weights.rehearse(|| self.parts(&self.options.loader(gpu), staged))?;
        if parts.numerics != self.info.numerics {
            return Err(CudaError::Unavailable(format!(
                "the new weights would compute as {} and the served ones do as {}, as when the \
                 scales of keys and values differ; restart the worker on them",
                parts.numerics, self.info.numerics
            )));
        }
        Ok(())
    }

    pub(super) fn rebuild(&mut self, weights: StagedWeights) -> Result<()> {
        let (began, staged) = (Instant::now(), own(&weights)?);
        self.weights.wake(&self.stream)?;
        self.stream.wait()?;
        let Parts {
            sampler,
            network,
            adapters,
            routed,
            draft_network,
            acceptor,
            tower,
            numerics: _,
        } = self.weights.replay(|| self.parts(&self.loader, staged))?;
        (self.sampler, self.network, self.acceptor) = (sampler, network, acceptor);
        (self.adapters, self.routed, self.tower) = (adapters, routed, tower);
        self.loader.load_all()?;
        tracing::debug!(elapsed = ?began.elapsed(), "the new weights are on the GPU");
        thread::spawn(|| drop(weights));

        // A launch holds some weights by value, such as a layer's scale.
        if let (Some(drafter), Some(model)) = (&mut self.drafter, draft_network) {
            drafter.replace(&self.stream, model, &self.network.taps)?;
        }
        if !self.graphs.is_empty() {
            self.capture()?;
        }
        tracing::debug!(elapsed = ?began.elapsed(), "the graphs have the new weights");
        self.stream.wait()
    }

    pub(super) fn fall_asleep(&self, level: SleepLevel) -> Result<()> {
        self.stream.gpu().bind()?;
        self.pools.sleep(&self.stream, false)?;
        self.weights.sleep(&self.stream, level == SleepLevel::OffloadWeights)
    }

    pub(super) fn wake_part(&self, part: MemoryPart) -> Result<()> {
        self.stream.gpu().bind()?;
        match part {
            MemoryPart::Weights => {
                self.weights.wake(&self.stream)?;
                self.network.copies.iter().try_for_each(|copies| copies.restore(&self.stream))
            }
            MemoryPart::KvCache => self.pools.wake(&self.stream),
        }
    }
}
