//! LoRA adapters: low-rank updates of a model's matrices, of which a request may name one.

use std::{collections::BTreeMap, fmt, sync::Arc};

/// The highest rank that any executor takes.
pub const ADAPTER_RANK_MAX: u32 = 256;

/// Names an adapter by its weights and scales, whatever it is called and wherever it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AdapterDigest(pub [u8; 32]);

#[derive(Clone, Debug)]
pub struct Adapter {
    pub digest: AdapterDigest,
    /// Only a worker has them. A request keeps them alive, so it outlasts an unload.
    pub weights: Option<Arc<AdapterWeights>>,
}

/// The update of each matrix that an adapter changes, by the name of its module.
#[derive(Clone, Default, PartialEq)]
pub struct AdapterWeights(pub BTreeMap<Arc<str>, LowRank>);

/// Adds `scale * B * A` to a matrix.
#[derive(Clone, PartialEq)]
pub struct LowRank {
    pub rank: usize,
    pub scale: f32,
    /// `[rank, inputs]`.
    pub a: Arc<[f32]>,
    /// Transposed: `[rank, outputs]`.
    pub b: Arc<[f32]>,
}

/// The room that an executor has for adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterLimits {
    /// How many adapters it holds, and so how many one step may use.
    pub slots: u32,
    pub max_rank: u32,
}

/// One of an executor's places for an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AdapterSlot(pub u32);

/// The adapters of one step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepAdapters {
    /// Each replaces all that its slot held, before this step runs. No step in flight uses the slot.
    pub loads: Vec<(AdapterSlot, Arc<AdapterWeights>)>,
    /// Slots whose adapters the worker no longer has, so that their memory may go.
    pub unloads: Vec<AdapterSlot>,
    /// One for each row, or none at all if no row has an adapter.
    pub rows: Vec<Option<AdapterSlot>>,
}

impl fmt::Display for AdapterDigest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(f)
    }
}

impl Adapter {
    /// As a gateway knows it.
    pub fn named(digest: AdapterDigest) -> Self {
        Self { digest, weights: None }
    }
}

impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl AdapterWeights {
    pub fn max_rank(&self) -> u32 {
        self.0.values().map(|update| update.rank as u32).max().unwrap_or(0)
    }

    /// With `self` as its weights.
    pub fn into_adapter(self) -> Adapter {
        let mut hasher = blake3::Hasher::new_derive_key("baton adapter 1");
        for (module, LowRank { rank, scale, a, b }) in &self.0 {
            for size in [module.len(), *rank, a.len(), b.len()] {
                hasher.update(&(size as u64).to_le_bytes());
            }
            hasher.update(module.as_bytes()).update(&scale.to_le_bytes());
            hasher.update(bytemuck::cast_slice(a)).update(bytemuck::cast_slice(b));
        }
        Adapter { digest: AdapterDigest(hasher.finalize().into()), weights: Some(self.into()) }
    }
}

impl fmt::Debug for AdapterWeights {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "AdapterWeights({} modules)", self.0.len())
    }
}
