use baton_model::{Activation, PackedFormat, Tensor, Weight};
use half::bf16;
use rayon::prelude::*;

use super::{
    bf16_matrix, fp8_noise, gating,
    gemm::{activate, invariant_gemm, reference as product},
    packed::int,
    poisoned, relative_error, rig,
};
use crate::{
    layers::{
        Activator,
        moe::{Experts, MoeShape, MoeWeights, Rows},
    },
    linear::{Fp8Use, Join, Linear, Narrow, Output, Use, room_for},
    rig::{Rig, noise, packed_noise},
    runtime::{Buffer, Scratch, kernels::experts::Choice},
};

const TOKENS: usize = 1500;
const EXPERTS: usize = 128;
const TOP_K: usize = 7;

/// One of an expert's two matrices, for all experts.
struct Stack {
    weights: Vec<Vec<Weight>>,
    values: Vec<Vec<bf16>>,
    bias: Vec<bf16>,
}

impl Stack {
    fn new(seed: u64, shape: [usize; 2], weight: &impl Fn(u64, [usize; 2]) -> Weight) -> Self {
        let weights: Vec<_> =
            (0..EXPERTS as u64).map(|x| vec![weight(seed + 2 * x, shape)]).collect();
        let values = weights.par_iter().map(|parts| parts[0].to_bf16()).collect();
        Self { weights, values, bias: noise(seed, EXPERTS * shape[0], 0.3) }
    }

    fn reference(&self, expert: usize, x: &[bf16]) -> Vec<f64> {
        let sums = product(x, &self.values[expert], x.len());
        let bias = &self.bias[expert * sums.len()..];
        sums.iter().zip(bias).map(|(sum, bias)| sum + bias.to_f64()).collect()
    }

    fn upload(&self, rig: &Rig, fp8: Fp8Use) -> Linear {
        let matrix = rig.upload(&self.weights, Join::Stacked, fp8).unwrap();
        Linear { matrix, bias: Some(in_f32(rig, &self.bias).into()) }
    }
}

fn in_f32(rig: &Rig, values: &[bf16]) -> Buffer {
    Buffer::holding(&rig.stream, &values.iter().map(|x| x.to_f32()).collect::<Vec<_>>()).unwrap()
}

struct Layer {
    hidden: usize,
    router: Vec<bf16>,
    router_bias: Vec<bf16>,
    gate_up: Stack,
    activation: Activation,
    down: Stack,
}

impl Layer {
    /// Experts tie in pairs, so an odd `top_k` always has to choose between equals.
    fn new([hidden, inner]: [usize; 2], weight: impl Fn(u64, [usize; 2]) -> Weight) -> Self {
        let in_pairs = |width: usize, scale| {
            noise(1, EXPERTS / 2 * width, scale)
                .chunks(width)
                .flat_map(|row| row.repeat(2))
                .collect()
        };
        Self {
            hidden,
            router: in_pairs(hidden, 0.05),
            router_bias: in_pairs(1, 0.3),
            gate_up: Stack::new(2, [2 * inner, hidden], &weight),
            activation: Activation::ClampedSwiglu { limit: 1.5 },
            down: Stack::new(3, [hidden, inner], &weight),
        }
    }

    fn reference(&self, x: &[bf16]) -> Vec<f64> {
        let mut logits = product(x, &self.router, self.hidden);
        logits.iter_mut().zip(&self.router_bias).for_each(|(logit, bias)| *logit += bias.to_f64());
        let mut chosen: Vec<_> = (0..EXPERTS).collect();
        chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        chosen.truncate(TOP_K);
        let total: f64 = chosen.iter().map(|&expert| logits[expert].exp()).sum();
        let mut out = vec![0.0; self.hidden];
        for expert in chosen {
            let activated = activate(&self.gate_up.reference(expert, x), gating(self.activation));
            let activated: Vec<_> = activated.into_iter().map(bf16::from_f64).collect();
            let down = self.down.reference(expert, &activated);
            out.iter_mut().zip(down).for_each(|(out, y)| *out += y * logits[expert].exp() / total);
        }
        out
    }
}

fn check(rig: &Rig, layer: &Layer, fp8: Fp8Use) {
    let (stream, hidden, mut scratch) = (&rig.stream, layer.hidden, Scratch::default());
    let logits = scratch.activations("logits", room_for(TOKENS) * EXPERTS * 4);
    let weights = MoeWeights {
        router: Narrow::new(&rig.loader, bf16_matrix(rig, &layer.router, EXPERTS, hidden), logits),
        score_bias: None,
        router_bias: Some(in_f32(rig, &layer.router_bias)),
        groups: None,
        normalize: true,
        expert_scales: None,
        held: 0..EXPERTS,
        gate_up: layer.gate_up.upload(rig, fp8),
        activator: Activator::new(&rig.loader, layer.activation),
        down: layer.down.upload(rig, fp8),
    };
    let format = weights.down.matrix.format;
    let uses = [&weights.gate_up, &weights.down].map(|linear| Use {
        is_grouped: true,
        ..Use::new(&linear.matrix, Output::Bf16, room_for(TOKENS) * TOP_K)
    });
    let shape = MoeShape { hidden, experts: EXPERTS, top_k: TOP_K };
    let experts = Experts::new(&rig.loader, &mut scratch, shape, weights, room_for(TOKENS));
    let gemm = invariant_gemm(rig, &uses);
    scratch.allocate(stream).unwrap();
    let run = |x: &[bf16]| {
        let input = poisoned(rig, room_for(TOKENS) * hidden * 2);
        input.write(stream, x).unwrap();
        let (tokens, input) = (x.len() / hidden, input.address());
        let rows = Rows { tokens, live: None, x: input, scored: input, follows_gemm: false };
        experts.score(stream, rows).unwrap();
        experts.route(stream, rows, None).unwrap();
        experts.multiply(stream, &gemm, rows, Ok).unwrap();
        let choices: Vec<Choice> =
            experts.choices.buffer().read(stream, 0, tokens * TOP_K).unwrap();
        let outputs: Vec<bf16> = experts.outputs.buffer().read(stream, 0, x.len() * TOP_K).unwrap();
        let mixed = |at: usize| {
            let output =
                |choice: &Choice| outputs[choice.row as usize * hidden + at % hidden].to_f32();
            choices[at / hidden * TOP_K..][..TOP_K].iter().map(|x| x.weight * output(x)).sum()
        };
        (0..x.len()).map(mixed).collect::<Vec<f32>>()
    };

    // With this seed, no choice is so close that float32 and float64 could differ on it.
    let x = noise(5, TOKENS * hidden, 1.0);
    let (all, error_max) = (run(&x), if fp8 == Fp8Use::None { 1e-2 } else { 0.1 });
    x.par_chunks(hidden).zip(all.par_chunks(hidden)).enumerate().for_each(|(token, (x, got))| {
        let error = relative_error(got.iter().copied(), &layer.reference(x));
        assert!(error < error_max, "{format:?}: token {token} is off by {error}");
    });
    for tokens in [1, 2, 4, 9, 33, 100, 200, 400, 600] {
        assert!(
            run(&x[..tokens * hidden]) == all[..tokens * hidden],
            "{format:?}: {tokens} tokens"
        );
    }

    // Every token on the same experts, beside one whose logits are NaN.
    let crowded = run(&[x[..hidden].repeat(300), vec![bf16::NAN; hidden]].concat());
    assert!(crowded.chunks(hidden).take(300).all(|got| got == &all[..hidden]));
}

fn dense(seed: u64, [n, k]: [usize; 2]) -> Weight {
    let values: Vec<_> = noise(seed, n * k, 0.05).iter().map(|x| x.to_f32()).collect();
    Weight::Dense(Tensor::from_f32(&values, &[n, k]))
}

fn check_on_all_kernels(layer: &Layer) {
    [false, true].map(rig).iter().for_each(|rig| check(rig, layer, Fp8Use::None));
}

#[test]
fn experts_are_right_and_the_same_in_any_batch() {
    let layer = Layer::new([328, 88], dense);
    check_on_all_kernels(&Layer { activation: Activation::Silu, ..layer });
}

#[test]
fn packed_experts_are_right_and_the_same_in_any_batch() {
    check_on_all_kernels(&Layer::new([320, 192], |seed, shape| {
        packed_noise(seed, PackedFormat::Mxfp4, shape, None)
    }));
    // Each expert has its own order of columns, and some have none.
    check_on_all_kernels(&Layer::new([384, 128], |seed, shape| {
        packed_noise(seed, int(4, 128, false), shape, (seed % 3 > 0).then_some(seed))
    }));
}

#[test]
fn fp8_experts_are_close_and_the_same_in_any_batch() {
    let rig = &rig(false);
    check(rig, &Layer::new([336, 80], dense), Fp8Use::AllWeights);
    let in_blocks = Layer::new([400, 144], |seed, shape| fp8_noise(seed, shape, [128, 128]));
    check(rig, &in_blocks, Fp8Use::StoredWeights);
}
