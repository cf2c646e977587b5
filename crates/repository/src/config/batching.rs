//! How a model's requests wait and are joined.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use baton_proto::inference::model_queue_policy::TimeoutAction;
use baton_proto::inference::model_sequence_batching::StrategyChoice;
use baton_proto::inference::{ModelConfig, ModelSequenceBatching};

use crate::batcher::{Policy, SequencePolicy};

/// For a model with no `max_queue_size`.
const QUEUED_REQUESTS_MAX: usize = 4096;

#[derive(Clone, Debug)]
pub enum Batching {
    Dynamic(Policy),
    Sequence(SequencePolicy),
}

#[derive(Clone, Debug)]
pub struct QueuePolicy {
    pub max_requests: usize,
    timeout: Option<Duration>,
    allows_override: bool,
}

impl Batching {
    pub(super) fn new(config: &ModelConfig, max_rows: usize) -> Result<Self> {
        Ok(match (&config.dynamic_batching, &config.sequence_batching) {
            (None, None) => Self::Dynamic(Policy::default()),
            (Some(it), None) => {
                let delay = it.max_queue_delay_microseconds;
                Self::Dynamic(policy(max_rows, &it.preferred_batch_size, delay)?)
            }
            (None, Some(sequences)) => Self::Sequence(sequence_policy(sequences, max_rows)?),
            (Some(_), Some(_)) => bail!("it has both dynamic_batching and sequence_batching"),
        })
    }
}

fn policy(max_rows: usize, preferred: &[i32], delay_microseconds: u64) -> Result<Policy> {
    let preferred_rows = Vec::from_iter(preferred.iter().map(|&rows| rows as usize));
    let is_valid = preferred_rows.iter().all(|rows| (1..=max_rows).contains(rows));
    ensure!(is_valid, "each preferred_batch_size must be from 1 to max_batch_size");
    let preferred_rows = preferred_rows.into_iter().map(|rows| rows..=rows).collect();
    Ok(Policy { max_rows, preferred_rows, delay: Duration::from_micros(delay_microseconds) })
}

fn sequence_policy(config: &ModelSequenceBatching, max_rows: usize) -> Result<SequencePolicy> {
    let idle_limit = Duration::from_micros(config.max_sequence_idle_microseconds);
    let rows = max_rows.max(1);
    Ok(match config.strategy_choice.as_ref().expect("the defaults are filled in") {
        StrategyChoice::Direct(direct) => {
            let share = direct.minimum_slot_utilization;
            ensure!((0.0..=1.0).contains(&share), "minimum_slot_utilization must be from 0 to 1");
            let mut batches = policy(max_rows, &[], direct.max_queue_delay_microseconds)?;
            batches.preferred_rows.push((share * rows as f32).ceil() as usize..=rows);
            SequencePolicy { batches, slots: rows, keeps_rows: true, idle_limit }
        }
        StrategyChoice::Oldest(oldest) => {
            let delay = oldest.max_queue_delay_microseconds;
            let batches = policy(max_rows, &oldest.preferred_batch_size, delay)?;
            let slots = usize::try_from(oldest.max_candidate_sequences).ok().filter(|&it| it > 0);
            SequencePolicy { batches, slots: slots.unwrap_or(rows), keeps_rows: false, idle_limit }
        }
    })
}

impl QueuePolicy {
    pub(super) fn new(config: &ModelConfig) -> Self {
        let policy = config.dynamic_batching.as_ref().and_then(|it| it.default_queue_policy);
        let policy = policy.unwrap_or_default();
        // DELAY only lets other requests go first.
        let rejects = policy.timeout_action() == TimeoutAction::Reject;
        let timeout = Duration::from_micros(policy.default_timeout_microseconds);
        Self {
            max_requests: match policy.max_queue_size {
                0 => QUEUED_REQUESTS_MAX,
                size => size as usize,
            },
            timeout: Some(timeout).filter(|it| rejects && !it.is_zero()),
            allows_override: rejects && policy.allow_timeout_override,
        }
    }

    /// How long a request may wait. As in Triton, its own `timeout` can only shorten that.
    pub fn timeout(&self, asked: Option<Duration>) -> Option<Duration> {
        let asked = asked.filter(|it| self.allows_override && !it.is_zero());
        self.timeout.into_iter().chain(asked).min()
    }
}
