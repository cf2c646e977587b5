//! A tower's branches that have RMS norms on both sides, and bounds on their matmuls.

use baton_model::{self as model, Clamp, ClampedBranch, HeadNorm, Op};

use super::rows::{RowCopier, SPARE};
use crate::{
    encoder::{Dense, Heads, Pass, Qkv, Rotate, RowNorm, Term, TwoWayAttention},
    error::Result,
    layers::{Builder, Norm},
    runtime::{
        Address, Kernel, Launch, Region, Source,
        kernels::{activation::Activation, norm_heads, per_layer_gate},
    },
};

pub struct Branch {
    pre: RowNorm,
    /// Q, k and v, or gate and up.
    inputs: Vec<ClampedDense>,
    mixer: Mixer,
    output: ClampedDense,
    post: Option<RowNorm>,
    unnormed: RowNorm,
    normed: Region,
    /// The queries, keys and values side by side, or the gates.
    inner: Region,
    /// What one matmul writes before it goes elsewhere.
    projected: Region,
    kernel: Kernel,
}

enum Mixer {
    /// With the norms of each head of the queries, the keys and the values.
    Attention(TwoWayAttention, [Option<Norm>; 3]),
    Gate(Activation),
}

struct ClampedDense {
    dense: Dense,
    clamp: Clamp,
    clamped: Region,
    copier: RowCopier,
}

impl Branch {
    pub fn new(
        builder: &mut Builder,
        ClampedBranch { branch, clamps }: &ClampedBranch,
    ) -> Result<Self> {
        let (hidden, loader) = (builder.hidden, builder.loader);
        let (linears, mixer, file): (Vec<_>, _, _) = match &branch.op {
            Op::Attention(attention) => {
                let kv = attention.kv.as_ref().expect("a tower's attention has its own keys");
                let [q, k, v] =
                    [&attention.q_norm, &kv.k_norm, &kv.v_norm].map(|norm| match norm {
                        Some(HeadNorm::EachHead(norm)) => {
                            builder.norm(norm, attention.head_dim).map(Some)
                        }
                        Some(HeadNorm::AllHeads(_)) => {
                            unreachable!("a tower norms each head apart")
                        }
                        None => Ok(None),
                    });
                let kernel = TwoWayAttention::new(loader, Heads::of(attention))?;
                (
                    attention.linears().collect(),
                    Mixer::Attention(kernel, [q?, k?, v?]),
                    norm_heads::FILE,
                )
            }
            Op::Mlp(mlp) => {
                let gate = Activation::gating(mlp.activation).expect("a tower's activations gate");
                let linears = mlp.gate.iter().chain([&mlp.up, &mlp.down]).collect();
                (linears, Mixer::Gate(gate), per_layer_gate::FILE)
            }
            _ => unreachable!("a tower has only attention and MLPs"),
        };
        let clamped = |(linear, &clamp)| ClampedDense::new(builder, linear, clamp);
        let mut inputs: Vec<_> =
            linears.into_iter().zip(clamps).map(clamped).collect::<Result<_>>()?;
        let output = inputs.pop().expect("a branch ends with a matmul");
        let width = output.dense.inputs();
        let rms = |norm: &model::Norm| RowNorm::rms(builder, norm, hidden);
        let unnormed = || RowNorm::identity(builder, hidden);
        Ok(Self {
            pre: branch.pre.as_ref().map_or_else(unnormed, rms)?,
            post: branch.post.as_ref().map(rms).transpose()?,
            unnormed: unnormed()?,
            normed: builder.rows("normed", hidden),
            inner: builder.rows(SPARE[0], inputs.len() * width),
            projected: builder.rows(SPARE[1], width.max(hidden)),
            kernel: loader.overlapping(Source::new(file)),
            inputs,
            mixer,
            output,
        })
    }

    /// Adds its output to `states`.
    pub fn run(&self, pass: &Pass, states: Address, rotate: Option<Rotate>) -> Result<()> {
        let (stream, rows, width) =
            (pass.stream, pass.sequences.rows(), self.output.dense.inputs());
        let [normed, inner, projected] =
            [&self.normed, &self.inner, &self.projected].map(Region::address);
        self.pre.run(stream, rows, states, normed)?;
        let mixed = match &self.mixer {
            Mixer::Attention(attention, norms) => {
                let heads = attention.heads;
                for (part, (input, norm)) in self.inputs.iter().zip(norms).enumerate() {
                    input.run(pass, normed, projected)?;
                    let args = norm_heads::Args {
                        x: projected,
                        norm: Norm::argument(norm.as_ref()),
                        out: inner.offset(2 * part * width),
                        patches: rows as u32,
                        heads: heads.count as u32,
                        dim: heads.dim as u32,
                    };
                    self.kernel.launch(
                        stream,
                        Launch::covering(16 * rows * heads.count, 256),
                        &args,
                    )?;
                }
                rotate
                    .iter()
                    .try_for_each(|rotate| rotate(Qkv { values: inner, bias: None, heads }))?;
                attention.run(pass, inner, [None; 2], projected)?;
                projected
            }
            &Mixer::Gate(activation) => {
                self.inputs[0].run(pass, normed, inner)?;
                self.inputs[1].run(pass, normed, projected)?;
                let args = per_layer_gate::Args {
                    gate: inner,
                    bias: None,
                    inputs: projected,
                    picks: None,
                    rows: rows as u32,
                    width: width as u32,
                    stride: width as u32,
                    activation,
                };
                self.kernel.launch(stream, Launch::covering(rows * width / 8, 128), &args)?;
                inner
            }
        };
        self.output.run(pass, mixed, normed)?;
        let term = Term { values: normed, bias: None, norm: self.post.as_ref() };
        self.unnormed.add_and_run(stream, rows, states, term, None, states)
    }
}

impl ClampedDense {
    fn new(builder: &mut Builder, linear: &model::Linear, clamp: Clamp) -> Result<Self> {
        let dense = Dense::new(builder, linear, None)?;
        let clamped = builder.rows(SPARE[2], dense.inputs());
        Ok(Self { dense, clamp, clamped, copier: RowCopier::new(builder.loader) })
    }

    fn run(&self, pass: &Pass, x: Address, out: Address) -> Result<()> {
        let (Self { dense, clamp, clamped, copier }, rows) = (self, pass.sequences.rows());
        let x =
            copier.clamp(pass.stream, [rows, dense.inputs()], x, clamped.address(), clamp.input)?;
        dense.run(pass, rows, x, out)?;
        copier.clamp(pass.stream, [rows, dense.outputs()], out, out, clamp.output).map(drop)
    }
}
