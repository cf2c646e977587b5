//! A tower's branches that have RMS norms on both sides, and bounds on their matmuls.

use std::slice;

use baton_engine::DeviceError;
use baton_model::{Activation, Clamp, ClampedBranch, HeadNorm, Op};

use super::patches::Angles;
use crate::{Machine, encoder::Heads, layers::Norm, linear::Matrix, math};

pub(super) struct Branch {
    pre: Option<Norm>,
    /// Q, k and v, or gate and up.
    inputs: Vec<ClampedMatrix>,
    mixer: Mixer,
    output: ClampedMatrix,
    post: Option<Norm>,
}

enum Mixer {
    /// With the norms of each head of the queries, the keys and the values.
    Attention(Heads, [Option<Norm>; 3]),
    Gate(Activation),
}

struct ClampedMatrix(Matrix, Clamp);

impl Branch {
    pub fn new(
        machine: &mut Machine,
        ClampedBranch { branch, clamps }: &ClampedBranch,
        hidden: usize,
    ) -> Result<Self, DeviceError> {
        let (linears, mixer): (Vec<_>, _) = match &branch.op {
            Op::Attention(attention) => {
                let &baton_model::Attention { heads: count, head_dim: dim, scale, .. } = attention;
                let kv = attention.kv.as_ref().expect("a tower's attention has its own keys");
                let norms = [&attention.q_norm, &kv.k_norm, &kv.v_norm].map(|norm| {
                    match norm.as_ref()? {
                        HeadNorm::EachHead(norm) => Some(Norm::new(norm, dim)),
                        HeadNorm::AllHeads(norm) => Some(Norm::new(norm, count * dim)),
                    }
                });
                (
                    attention.linears().collect(),
                    Mixer::Attention(Heads { count, dim, scale }, norms),
                )
            }
            Op::Mlp(mlp) => {
                (mlp.gate.iter().chain([&mlp.up, &mlp.down]).collect(), Mixer::Gate(mlp.activation))
            }
            _ => unreachable!("a tower has only attention and MLPs"),
        };
        let clamped = |(linear, &clamp)| Ok(ClampedMatrix(Matrix::new(machine, linear)?, clamp));
        let mut inputs: Vec<_> =
            linears.into_iter().zip(clamps).map(clamped).collect::<Result<_, DeviceError>>()?;
        let output = inputs.pop().expect("a branch ends with a matmul");
        let [pre, post] =
            [&branch.pre, &branch.post].map(|x| x.as_ref().map(|x| Norm::new(x, hidden)));
        Ok(Self { pre, inputs, mixer, output, post })
    }

    /// `states` are those of one tile.
    pub fn add_to(&self, machine: &mut Machine, angles: &Angles, states: &mut [f32]) {
        let mut input = states.to_vec();
        self.pre.iter().for_each(|norm| norm.apply(machine, &mut input));
        let mut parts = Vec::from_iter(self.inputs.iter().map(|x| x.apply(machine, input.clone())));
        let (width, isa) = (self.output.0.inputs(), machine.isa);
        let mixed = match &self.mixer {
            Mixer::Attention(heads, norms) => {
                for (part, norm) in parts.iter_mut().zip(norms) {
                    norm.iter().for_each(|norm| norm.apply(machine, part));
                }
                let patches = 0..parts[0].len() / width;
                let rows = patches
                    .clone()
                    .flat_map(|at| parts.iter().map(move |x| &x[at * width..][..width]));
                let (mut qkv, mut attended) = (Vec::from_iter(rows).concat(), Vec::new());
                angles.rotate(machine, *heads, &mut qkv);
                heads.attend(machine, &qkv, slice::from_ref(&patches), &mut attended);
                attended
            }
            Mixer::Gate(activation) => {
                let mut gates = parts.remove(0);
                machine.pool.for_rows(&mut gates, width, |patch, row| {
                    isa.vectorize(
                        #[inline(always)]
                        || math::gate(*activation, row, &parts[0][patch * width..]),
                    );
                });
                gates
            }
        };
        let mut update = self.output.apply(machine, mixed);
        self.post.iter().for_each(|norm| norm.apply(machine, &mut update));
        states.iter_mut().zip(update).for_each(|(value, update)| *value += update);
    }
}

impl ClampedMatrix {
    fn apply(&self, machine: &mut Machine, mut input: Vec<f32>) -> Vec<f32> {
        let clamp = |values: &mut [f32], [least, most]: [f32; 2]| {
            values.iter_mut().for_each(|value| *value = value.max(least).min(most));
        };
        let mut out = Vec::new();
        clamp(&mut input, self.1.input);
        self.0.apply(machine, &input, &mut out);
        clamp(&mut out, self.1.output);
        out
    }
}
