//! Keeps some of a pass's residual streams, side by side, for a drafter to read.

use baton_model::ModelSpec;

use crate::{
    driver::{Address, Buffer, Kernel, Launch, Stream},
    error::Result,
    kernels::{Loader, Shape},
    scratch::Scratch,
};

#[repr(C)]
struct Args {
    residual: Address,
    delta: Address,
    bias: Address,
    out: Address,
    stride: u32,
    delta_scale: f32,
}

pub struct Taps {
    /// `[tokens, width]` bf16, as of the latest pass.
    pub kept: Buffer,
    /// Each stream is kept as it enters the layer of this index, or else the final norm.
    layers: Vec<usize>,
    shape: Shape,
    delta_scale: f32,
    kernel: Kernel,
}

impl Taps {
    /// `None` if there are no `layers`.
    pub fn new(
        loader: Loader,
        spec: &ModelSpec,
        shape: Shape,
        layers: &[usize],
        tokens: usize,
    ) -> Result<Option<Self>> {
        if layers.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            kept: Buffer::new(loader.gpu, tokens * layers.len() * shape.hidden * 2)?,
            layers: layers.to_vec(),
            shape,
            delta_scale: spec.residual_scale,
            kernel: loader.overlapping(shape.tap())?,
        }))
    }

    pub fn width(&self) -> usize {
        self.layers.len() * self.shape.hidden
    }

    pub fn keeps(&self, layer: usize) -> bool {
        self.layers.contains(&layer)
    }

    /// Goes before the norm that opens `layer`, and takes the same `bias`.
    pub fn keep(
        &self,
        stream: &Stream,
        scratch: &Scratch,
        tokens: usize,
        layer: usize,
        bias: Option<Address>,
    ) -> Result<()> {
        for (tap, _) in self.layers.iter().enumerate().filter(|&(_, &tapped)| tapped == layer) {
            let args = Args {
                residual: scratch.residual.address(),
                delta: bias.map(|_| scratch.delta.address()).unwrap_or_default(),
                bias: bias.unwrap_or_default(),
                out: self.kept.address().offset(tap * self.shape.hidden * 2),
                stride: self.width() as u32,
                delta_scale: self.delta_scale,
            };
            self.kernel.launch(stream, Launch::new(tokens, self.shape.norm_threads()), &args)?;
        }
        Ok(())
    }
}
