//! Estimates of what steps and drafts cost on a device, by which speculation chooses its length.

use baton_engine::StepCost;
use baton_model::{Decoder, DraftModel, Linear, Mlp, Op, Weight};

use crate::Device;

/// The bytes of weights that a step of Llama 3 8B reads.
const MEASURED_BYTES: f32 = 1.5e10;
/// Roughly the bytes that a GPU could read in the time that a layer's kernels take to start.
const LAUNCH_BYTES: f32 = 5e7;

impl Device {
    /// What drafts cost. The GPU's figures are an H100's with a dense model of [`MEASURED_BYTES`].
    pub(crate) fn step_cost(self, decoder: &Decoder) -> StepCost {
        // The host's share of a step grows as the model shrinks.
        let no_overlap = (0.02 * MEASURED_BYTES / bytes_read(decoder)).min(0.1);
        match (self, decoder.moes().next()) {
            (Self::Cpu, _) => StepCost { free_tokens: 1, per_token: 0.12, no_overlap: 0.0 },
            (Self::Cuda(_), None) => StepCost { free_tokens: 32, per_token: 0.003, no_overlap },
            // Each further token wakes further experts.
            (Self::Cuda(_), Some(_)) => StepCost { free_tokens: 1, per_token: 0.2, no_overlap },
        }
    }

    /// An estimate of one pass of `drafter`, as a share of a step of `target`.
    pub(crate) fn pass_cost(self, drafter: &DraftModel, target: &Decoder) -> f32 {
        let per_layer = if self == Self::Cpu { 0.0 } else { LAUNCH_BYTES };
        // The embedding, the head and the sampler count as one more layer.
        let cost =
            |decoder: &Decoder| bytes_read(decoder) + per_layer * (decoder.num_layers() + 1) as f32;
        cost(&drafter.decoder) / cost(target)
    }
}

/// Of weights, for one token.
fn bytes_read(decoder: &Decoder) -> f32 {
    let size = |linear: &Linear| match &linear.weight {
        // As a GPU holds it, in bf16.
        Weight::Dense(_) => 2 * linear.outputs() * linear.inputs(),
        quantized => quantized.size_bytes(),
    };
    let of_op = |op: &Op| match op {
        Op::Moe(moe) => {
            let chosen = &moe.experts[..moe.router.top_k];
            let shared = moe.shared.as_ref().map(|shared| &shared.mlp);
            chosen.iter().chain(shared).flat_map(Mlp::linears).map(size).sum::<usize>()
        }
        op => op.linears().into_iter().map(size).sum(),
    };
    (decoder.ops().map(of_op).sum::<usize>() + size(&decoder.head.linear)) as f32
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;

    use super::*;

    #[test]
    fn a_step_reads_packed_weights_at_their_packed_size() {
        // Two layers in NVFP4, and a head: half a byte for each weight, and a byte for each 16.
        let weights = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 80) + 64 * 320;
        let decoder = Fixture::tiny("compressed-nvfp4").model.decoder;
        assert_eq!(bytes_read(&decoder), (weights / 2 + weights / 16) as f32);
    }
}
