//! An encoder's forward pass, in float32, over inputs that lie end to end with no padding.

#[allow(unsafe_code)]
mod attention;
mod executor;

use std::ops::Range;

use baton_engine::DeviceError;
use baton_model::Op;

pub(crate) use self::attention::Heads;
pub use self::executor::CpuEncoderExecutor;
use crate::{Machine, layers::LayerNorm, linear::Matrix, scratch::Scratch};

pub(crate) struct Encoder {
    blocks: Vec<Block>,
}

/// Two matmuls. Between them is attention, or else the first one's activation.
struct Block {
    first: Matrix,
    heads: Option<Heads>,
    second: Matrix,
    norm: LayerNorm,
    norm_first: bool,
}

impl Encoder {
    pub fn new(machine: &mut Machine, encoder: &baton_model::Encoder) -> Result<Self, DeviceError> {
        let blocks = encoder.blocks.iter().map(|block| Block::new(machine, block));
        Ok(Self { blocks: blocks.collect::<Result<_, _>>()? })
    }

    /// `states` has a row for each token, and `inputs` say which rows belong together. `rotate`
    /// may change the rows of queries, keys and values before they attend.
    pub fn forward(
        &self,
        machine: &mut Machine,
        scratch: &mut Scratch,
        states: &mut [f32],
        inputs: &[Range<usize>],
        rotate: impl Fn(&mut Machine, Heads, &mut [f32]),
    ) {
        let [mut inner, mut attended, mut update] = [(); 3].map(|()| scratch.take());
        for block in &self.blocks {
            if block.norm_first {
                (*states).clone_into(&mut update);
                block.norm.apply(machine, &mut update);
            }
            block.first.apply(machine, if block.norm_first { &update } else { states }, &mut inner);
            if let Some(heads) = block.heads {
                rotate(machine, heads, &mut inner);
                heads.attend(machine, &inner, inputs, &mut attended);
            }
            let mixed = if block.heads.is_some() { &attended } else { &inner };
            block.second.apply(machine, mixed, &mut update);
            states.iter_mut().zip(&update).for_each(|(value, update)| *value += update);
            if !block.norm_first {
                block.norm.apply(machine, states);
            }
        }
        [update, attended, inner].into_iter().for_each(|buffer| scratch.give_back(buffer));
    }
}

impl Block {
    fn new(machine: &mut Machine, block: &baton_model::EncoderBlock) -> Result<Self, DeviceError> {
        let (first, heads, second) = match &block.op {
            Op::Attention(attention) => {
                let &baton_model::Attention { heads: count, head_dim: dim, scale, .. } = attention;
                let qkv = Vec::from_iter(attention.linears().take(3));
                (Matrix::stacked(machine, &qkv)?, Some(Heads { count, dim, scale }), &attention.o)
            }
            Op::Mlp(mlp) => (Matrix::activated(machine, &mlp.up, mlp.activation)?, None, &mlp.down),
            _ => unreachable!("an encoder has only attention and MLPs"),
        };
        let (second, norm) = (Matrix::new(machine, second)?, LayerNorm::new(&block.norm));
        Ok(Self { first, heads, second, norm, norm_first: block.norm_first })
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use baton_model::{Activation, EncoderBlock, Mlp, Tensor};

    use super::*;
    use crate::{Isa, pool::Pool};

    #[test]
    fn a_block_norms_its_input_or_its_sum() {
        let run = |norm_first| {
            let identity = || Tensor::from_f32(&[1.0, 0.0, 0.0, 1.0], &[2, 2]).into();
            let activation = Activation::SquaredRelu;
            let op = Op::Mlp(Mlp { gate: None, up: identity(), down: identity(), activation });
            let [weight, bias] = [2.0, 1.0].map(|x| Tensor::from_f32(&[x; 2], &[2]));
            let norm = baton_model::LayerNorm { weight, bias, eps: 0.0 };
            let blocks = vec![EncoderBlock { op, norm, norm_first }];
            let pool = Pool::new(NonZeroUsize::MIN).unwrap();
            let machine = &mut Machine { isa: Isa::best(), pool, weights: Default::default() };
            let encoder = Encoder::new(machine, &baton_model::Encoder { blocks }).unwrap();
            let mut states = [-1.0, 0.0];
            encoder.forward(machine, &mut Scratch::default(), &mut states, &[], |_, _, _| ());
            states
        };
        assert_eq!([run(true), run(false)], [[-1.0, 9.0], [-1.0, 3.0]]);
    }
}
