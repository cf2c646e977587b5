//! Layer norms and RMS norms of whole rows, with the residual sum before them.

use baton_model as model;

use crate::{
    error::Result,
    layers::Builder,
    runtime::{
        Address, Buffer, Kernel, Launch, Source, Stream,
        kernels::{File, row, row_norm},
    },
};

/// The threads that share a row, and the rows of a block. The first decides the order of the sums.
fn shape(width: usize) -> (usize, usize) {
    if width <= 1280 { (32, 4) } else { (width.div_ceil(32).next_multiple_of(32).min(1024), 1) }
}

/// Of a kernel that includes `row.cuh`.
pub(super) fn source(file: File, width: usize) -> Source {
    let (threads, rows) = shape(width);
    Source::new(file).with("WIDTH", width).with("ROW_THREADS", threads).with("BLOCK_ROWS", rows)
}

pub(super) fn launch(rows: usize, width: usize) -> Launch {
    let (threads, block_rows) = shape(width);
    Launch::new(rows.div_ceil(block_rows), block_rows * threads)
}

/// An op's output, with what is still to be done to it: `norm(values + bias)`.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub values: Address,
    /// In f32.
    pub bias: Option<Address>,
    pub norm: Option<&'a RowNorm>,
}

pub struct RowNorm {
    pub width: usize,
    gain: Option<Buffer>,
    bias: Option<Buffer>,
    epsilon: f32,
    kernel: Kernel,
}

impl RowNorm {
    /// Leaves rows as they are, for a sum that no norm follows.
    pub fn identity(builder: &Builder, width: usize) -> Result<Self> {
        builder.require_width("the width of a norm", width)?;
        let kernel = builder.loader.overlapping(source(row_norm::FILE, width));
        Ok(Self { width, gain: None, bias: None, epsilon: 0.0, kernel })
    }

    pub fn layer(builder: &Builder, norm: &model::LayerNorm) -> Result<Self> {
        let upload = |x: &model::Tensor| Buffer::holding(builder.stream, &x.to_f32()).map(Some);
        let (gain, bias) = (upload(&norm.weight)?, upload(&norm.bias)?);
        Ok(Self {
            gain,
            bias,
            epsilon: norm.eps,
            ..Self::identity(builder, norm.weight.shape()[0])?
        })
    }

    pub fn rms(builder: &Builder, norm: &model::Norm, width: usize) -> Result<Self> {
        let gain = Some(Buffer::holding(builder.stream, &norm.gains(width))?);
        Ok(Self { gain, epsilon: norm.eps, ..Self::identity(builder, width)? })
    }

    /// `out = norm(x)`. The two may be the same.
    pub fn run(&self, stream: &Stream, rows: usize, x: Address, out: Address) -> Result<()> {
        self.kernel.launch(stream, launch(rows, self.width), &self.args(rows, x, out))
    }

    /// `sum = x + term` and `out = norm(sum)`. Any of them may be the same.
    pub fn add_and_run(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        term: Term,
        sum: Option<Address>,
        out: Address,
    ) -> Result<()> {
        let args = row_norm::Args {
            term: Some(term.values),
            term_bias: term.bias,
            term_norm: Self::argument(term.norm),
            sum,
            ..self.args(rows, x, out)
        };
        self.kernel.launch(stream, launch(rows, self.width), &args)
    }

    fn args(&self, rows: usize, x: Address, out: Address) -> row_norm::Args {
        let (term_norm, norm, rows) =
            (Self::argument(None), Self::argument(Some(self)), rows as u32);
        row_norm::Args { x, term: None, term_bias: None, term_norm, sum: None, norm, out, rows }
    }

    /// As a kernel takes it.
    pub(super) fn argument(norm: Option<&Self>) -> row::RowNorm {
        row::RowNorm {
            gain: norm.and_then(|norm| norm.gain.as_ref()).map(Buffer::address),
            bias: norm.and_then(|norm| norm.bias.as_ref()).map(Buffer::address),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}
