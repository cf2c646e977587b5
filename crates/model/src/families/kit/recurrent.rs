//! Reads the shape of a recurrent layer from a config, and takes its convolution.

use std::ops::Range;

use super::Module;
use crate::{Convolution, Result, Tensor, config::Config};

/// Far above any real model; it keeps a damaged config from overflowing a width.
const SIZE_MAX: usize = 4096;

/// As in [`Recurrent`](crate::Recurrent).
#[derive(Clone, Copy)]
pub(crate) struct RecurrentSizes {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    taps: usize,
}

impl RecurrentSizes {
    /// `keys` name the fields above, in their order.
    pub fn read(config: &Config, keys: [&str; 5]) -> Result<Self> {
        let size = |index: usize| match config.required_size(keys[index])? {
            size @ ..=SIZE_MAX => Ok(size),
            _ => Err(config.invalid(format!("`{}` must be at most {SIZE_MAX}", keys[index]))),
        };
        let (heads, key_heads) = (size(0)?, size(1)?);
        if !heads.is_multiple_of(key_heads) {
            let problem = format!("`{}` is {key_heads} but must divide the {heads} heads", keys[1]);
            return Err(config.invalid(problem));
        }
        Ok(Self { heads, key_heads, key_dim: size(2)?, value_dim: size(3)?, taps: size(4)? })
    }

    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.heads * self.value_dim
    }

    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Takes `conv1d`. `qkv` are the stored channels of queries, keys and values.
    pub fn convolution(
        self,
        module: &Module,
        qkv: [Range<usize>; 3],
        bias: bool,
    ) -> Result<Convolution> {
        let take = |name, stored: &[usize], shape: &[usize]| {
            let stored = module.tensor(name, stored)?;
            let values = qkv.clone().map(|channels| stored.rows(channels).to_f32());
            Ok(Tensor::from_f32(&values.concat(), shape))
        };
        let (channels, taps) = (self.channels(), self.taps);
        Ok(Convolution {
            weight: take("conv1d.weight", &[channels, 1, taps], &[channels, taps])?,
            bias: bias.then(|| take("conv1d.bias", &[channels], &[channels])).transpose()?,
        })
    }
}

/// A recurrent state is kept in pages whose size the attention layers set.
pub(crate) fn require_attention(config: &Config, has_attention: bool) -> Result<()> {
    if has_attention {
        return Ok(());
    }
    Err(config.unsupported("a model with no attention layer", "use one that has at least one"))
}
