//! An encoder's blocks, in the order of their launches.

use baton_model::{self as model, Op};

use super::{Dense, Heads, Pass, RowNorm, TwoWayAttention, padding::padded};
use crate::{
    error::Result,
    layers::Builder,
    runtime::{Address, Region},
};

/// Rows of queries, keys and values as their matmul leaves them, without the bias.
#[derive(Clone, Copy)]
pub struct Qkv {
    /// `[rows, 3, heads.count, heads.stride()]`.
    pub values: Address,
    /// In f32, and laid out as a row is.
    pub bias: Option<Address>,
    pub heads: Heads,
}

/// Adds the bias to the queries and the keys, and turns them in place. It leaves the values alone.
pub type Rotate<'a> = &'a dyn Fn(Qkv) -> Result<()>;

pub struct Blocks {
    blocks: Vec<Block>,
    unnormed: RowNorm,
    /// The input of a block whose norm comes first.
    normed: Region,
    attended: Region,
    update: Region,
}

/// Two matmuls. Between them is attention, or else the first one's activation.
struct Block {
    first: Dense,
    inner: Region,
    attention: Option<TwoWayAttention>,
    second: Dense,
    norm: RowNorm,
    norm_first: bool,
}

impl Blocks {
    pub fn new(builder: &mut Builder, encoder: &model::Encoder) -> Result<Self> {
        let hidden = builder.hidden;
        builder.require_width("hidden_size", hidden)?;
        let blocks = encoder.blocks.iter().map(|block| Block::new(builder, block));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let attending = blocks.iter().filter(|block| block.attention.is_some());
        let attended = attending.map(|block| block.second.inputs()).max().unwrap_or(0);
        let normed = if blocks.iter().any(|block| block.norm_first) { hidden } else { 0 };
        Ok(Self {
            blocks,
            unnormed: RowNorm::identity(builder, hidden)?,
            normed: builder.rows("encoder normed", normed),
            attended: builder.rows("encoder attended", attended),
            update: builder.rows("encoder update", hidden),
        })
    }

    pub fn count(&self) -> usize {
        self.blocks.len()
    }

    /// Updates `states`, which have a row for each token and are from [`Builder::rows`].
    pub fn run(&self, pass: &Pass, states: Address) -> Result<()> {
        (0..self.count()).try_for_each(|index| self.run_one(pass, index, states, None))
    }

    /// The same for one block. The block before must be the last to have run, since its residual sum
    /// also norms this one's input.
    pub fn run_one(
        &self,
        pass: &Pass,
        index: usize,
        states: Address,
        rotate: Option<Rotate>,
    ) -> Result<()> {
        let (block, stream, rows) = (&self.blocks[index], pass.stream, pass.sequences.rows());
        let [normed, inner, attended, update] =
            [&self.normed, &block.inner, &self.attended, &self.update].map(Region::address);
        if block.norm_first && self.blocks[..index].last().is_none_or(|before| !before.norm_first) {
            block.norm.run(stream, rows, states, normed)?;
        }
        let input = if block.norm_first { normed } else { states };
        let mixed = match &block.attention {
            None => block.first.run(pass, rows, input, inner).map(|()| inner)?,
            Some(attention) => {
                let bias = block.first.multiply(pass, rows, input, inner)?.bias;
                let heads = attention.heads;
                rotate.iter().try_for_each(|rotate| rotate(Qkv { values: inner, bias, heads }))?;
                let value_bias = bias.map(|bias| bias.offset(2 * heads.width() * size_of::<f32>()));
                let biases = [bias.filter(|_| rotate.is_none()), value_bias];
                attention.run(pass, inner, biases, attended).map(|()| attended)?
            }
        };
        let term = block.second.multiply(pass, rows, mixed, update)?;
        let (norm, sum, out) = match self.blocks.get(index + 1) {
            _ if !block.norm_first => (&block.norm, None, states),
            Some(next) if next.norm_first => (&next.norm, Some(states), normed),
            _ => (&self.unnormed, None, states),
        };
        norm.add_and_run(stream, rows, states, term, sum, out)
    }
}

impl Block {
    fn new(builder: &mut Builder, block: &model::EncoderBlock) -> Result<Self> {
        let hidden = builder.hidden;
        let (first, attention, second) = match &block.op {
            Op::Attention(attention) => {
                let heads = Heads::of(attention);
                let qkv = attention.linears().take(3).map(|x| padded(x, [heads.dim, hidden]));
                (
                    Dense::stacked(builder, &Vec::from_iter(qkv), None)?,
                    Some(TwoWayAttention::new(builder.loader, heads)?),
                    Dense::new(builder, &padded(&attention.o, [hidden, heads.dim]), None)?,
                )
            }
            Op::Mlp(mlp) => (
                Dense::new(builder, &mlp.up, Some(mlp.activation))?,
                None,
                Dense::new(builder, &mlp.down, None)?,
            ),
            _ => unreachable!("an encoder has only attention and MLPs"),
        };
        let inner = builder.rows("encoder inner", first.outputs());
        let norm = RowNorm::layer(builder, &block.norm)?;
        Ok(Self { first, inner, attention, second, norm, norm_first: block.norm_first })
    }
}
