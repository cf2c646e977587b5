//! Whether a worker takes requests, as far as admins have a say in it.

use baton_engine::MemoryPart;
use baton_proto::v1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mode {
    /// The engine is frozen, with whatever requests it has kept.
    pub is_paused: bool,
    /// Only while it is paused, and from level 1 on.
    pub sleep: Option<Sleep>,
    /// Only during an admin's call.
    pub phase: Option<Phase>,
    /// Counts the times that it has begun to finish its requests.
    pub round: u64,
    /// Changes whenever a hello would, and as a change of weights begins. A link is good for one value.
    pub era: u64,
    /// The updates that it has taken.
    pub updates: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sleep {
    pub level: u32,
    pub weights_are_asleep: bool,
    /// Of weights that count as asleep, what some shards took back while another refused.
    pub woken_bytes: usize,
    pub cache_is_asleep: bool,
    /// From a sleep at level 2 until some are loaded.
    pub lacks_weights: bool,
}

impl Sleep {
    pub fn new(level: u32, lacks_weights: bool) -> Self {
        Self {
            level,
            weights_are_asleep: true,
            woken_bytes: 0,
            cache_is_asleep: true,
            lacks_weights,
        }
    }

    pub fn is_asleep(&self, part: MemoryPart) -> bool {
        match part {
            MemoryPart::Weights => self.weights_are_asleep,
            MemoryPart::KvCache => self.cache_is_asleep,
        }
    }

    pub fn note_awake(&mut self, part: MemoryPart) {
        match part {
            MemoryPart::Weights => self.weights_are_asleep = false,
            MemoryPart::KvCache => self.cache_is_asleep = false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Gateways send only answers that are under way.
    Finishing,
    /// Every link ends its requests.
    Aborting,
    /// It takes no request, and is about to have none.
    Closed,
    /// It has no link either.
    Switching,
}

impl Mode {
    pub fn refuses_requests(&self) -> bool {
        self.is_paused || self.phase.is_some_and(|phase| phase != Phase::Finishing)
    }

    /// As in `LinkUpdate.finishing`.
    pub fn finishing(&self) -> u64 {
        if self.phase == Some(Phase::Finishing) { self.round } else { 0 }
    }

    /// Whether the hello of a link from `era` may no longer be true.
    pub fn outdates(&self, era: u64) -> bool {
        self.era != era || self.phase == Some(Phase::Switching)
    }

    /// How much of `all` its weights a sleep at level 1 would move to the host, if it would move any.
    pub fn bytes_to_offload(&self, all: usize) -> Option<usize> {
        match self.sleep {
            Some(Sleep { lacks_weights: true, .. }) => None,
            Some(Sleep { weights_are_asleep: true, woken_bytes, .. }) => {
                (woken_bytes > 0).then_some(woken_bytes)
            }
            _ => Some(all),
        }
    }

    pub fn note_weights_loaded(&mut self) {
        self.sleep.iter_mut().for_each(|sleep| sleep.lacks_weights = false);
    }

    /// Discarded weights count, even if their memory is back.
    pub fn has_memory_asleep(&self) -> bool {
        self.sleep.is_some_and(|it| it.weights_are_asleep || it.cache_is_asleep || it.lacks_weights)
    }
}

impl From<Mode> for v1::PauseState {
    fn from(mode: Mode) -> Self {
        Self { is_paused: mode.is_paused, has_memory_asleep: mode.has_memory_asleep() }
    }
}
