//! Estimates of what steps and drafts cost on a device, by which speculation chooses its length.

use baton_engine::StepCost;
use baton_model::{Decoder, DraftModel, Linear, Op};

use crate::Device;

/// The weights that a step of Llama 3 8B reads.
const MEASURED_WEIGHTS: f32 = 7.5e9;
/// Roughly the weights that a GPU could read in the time that a layer's kernels take to start.
const LAUNCH_WEIGHTS: f32 = 2.5e7;

impl Device {
    /// What drafts cost. The GPU's figures are an H100's with a dense model of [`MEASURED_WEIGHTS`].
    pub(crate) fn step_cost(self, decoder: &Decoder) -> StepCost {
        // The host's share of a step grows as the model shrinks.
        let no_overlap = (0.02 * MEASURED_WEIGHTS / weights_read(decoder)).min(0.1);
        match (self, decoder.moes().next()) {
            (Self::Cpu, _) => StepCost { free_tokens: 1, per_token: 0.12, no_overlap: 0.0 },
            (Self::Cuda(_), None) => StepCost { free_tokens: 32, per_token: 0.003, no_overlap },
            // Each further token wakes further experts.
            (Self::Cuda(_), Some(_)) => StepCost { free_tokens: 1, per_token: 0.2, no_overlap },
        }
    }

    /// An estimate of one pass of `drafter`, as a share of a step of `target`.
    pub(crate) fn pass_cost(self, drafter: &DraftModel, target: &Decoder) -> f32 {
        let per_layer = if self == Self::Cpu { 0.0 } else { LAUNCH_WEIGHTS };
        // The embedding, the head and the sampler count as one more layer.
        let cost = |decoder: &Decoder| {
            weights_read(decoder) + per_layer * (decoder.num_layers() + 1) as f32
        };
        cost(&drafter.decoder) / cost(target)
    }
}

/// For one token.
fn weights_read(decoder: &Decoder) -> f32 {
    let size = |linear: &Linear| linear.outputs() * linear.inputs();
    let of_op = |op: &Op| match op {
        Op::Moe(moe) => moe.router.top_k * moe.experts[0].linears().map(size).iter().sum::<usize>(),
        op => op.linears().into_iter().map(size).sum(),
    };
    (decoder.ops().map(of_op).sum::<usize>() + size(&decoder.head.linear)) as f32
}
