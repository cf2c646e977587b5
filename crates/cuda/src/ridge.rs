//! Which models gain by computing prompts in small steps beside decodes, and how small.

use std::num::NonZeroU32;

use baton_core::Shard;
use baton_model::{Decoder, Linear, Op, Weight};

use crate::{CudaOptions, runtime::KernelSet};

/// Two tiles of rows. By their bandwidths, an H100's ridge is 254 tokens and an H200's 186.
const HOPPER_TOKENS: NonZeroU32 = NonZeroU32::new(256).unwrap();
/// With fewer, much of a step's time goes to starting its kernels.
const WEIGHTS_MIN: usize = 2 << 30;

/// For [`ExecutorInfo::ridge_tokens`](baton_engine::ExecutorInfo::ridge_tokens).
///
/// Quantized weights and shards leave few tokens' worth of spare arithmetic. Each further token wakes
/// further experts, and a recurrent layer has a cost for each step.
pub fn tokens(
    decoder: &Decoder,
    options: &CudaOptions,
    kernels: KernelSet,
    shard: Shard,
) -> Option<NonZeroU32> {
    let weights: usize = decoder.linears().map(|linear| linear.outputs() * linear.inputs()).sum();
    let gains = kernels == KernelSet::Hopper
        && shard.is_whole()
        && weights >= WEIGHTS_MIN
        && is_dense_bf16(decoder, options);
    gains.then_some(HOPPER_TOKENS)
}

fn is_dense_bf16(decoder: &Decoder, options: &CudaOptions) -> bool {
    let is_quantized = |linear: &Linear| {
        linear.weight.runs().iter().any(|run| matches!(run, Weight::Fp8(_) | Weight::Packed(_)))
    };
    !options.fp8.weights
        && !decoder.linears().any(is_quantized)
        && !decoder.ops().any(|op| matches!(op, Op::Moe(_) | Op::Recurrent(_) | Op::Latent(_)))
}

#[cfg(test)]
mod tests {
    use baton_conformance::Fixture;

    use super::*;
    use crate::Fp8;

    #[test]
    fn only_a_large_dense_model_in_bf16_has_a_ridge() {
        let (plain, decoder) = (CudaOptions::default(), |name| Fixture::tiny(name).model.decoder);
        let fp8 = CudaOptions { fp8: Fp8 { weights: true, kv: false }, ..plain.clone() };
        assert!(is_dense_bf16(&decoder("llama"), &plain));
        assert!(!is_dense_bf16(&decoder("llama"), &fp8));
        for name in ["qwen3-moe", "qwen3.5", "gptq", "fp8-tensor"] {
            assert!(!is_dense_bf16(&decoder(name), &plain), "{name}");
        }
        assert_eq!(tokens(&decoder("llama"), &plain, KernelSet::Hopper, Shard::default()), None);
    }
}
