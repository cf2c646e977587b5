use half::bf16;
use rayon::prelude::*;

use super::{
    gemm::{activate, matrix, reference as product},
    poisoned, relative_error, rig,
};
use crate::{
    layers::moe::{Experts, MoeShape, MoeWeights, Rows},
    linear::room_for,
    rig::{Rig, noise},
    runtime::{Scratch, kernels::activation::Activation},
};

const HIDDEN: usize = 328;
const INNER: usize = 88;
const TOKENS: usize = 1500;
const SHAPE: MoeShape = MoeShape { hidden: HIDDEN, experts: 128, top_k: 7 };

struct Layer {
    router: Vec<bf16>,
    gate_up: Vec<bf16>,
    down: Vec<bf16>,
}

impl Layer {
    /// Experts tie in pairs, so an odd `top_k` always has to choose between equals.
    fn new() -> Self {
        let size = SHAPE.experts * INNER * HIDDEN;
        let distinct = noise(1, SHAPE.experts / 2 * HIDDEN, 0.05);
        let router = distinct.chunks(HIDDEN).flat_map(|row| row.repeat(2)).collect();
        Self { router, gate_up: noise(2, 2 * size, 0.05), down: noise(3, size, 0.1) }
    }

    fn reference(&self, x: &[bf16]) -> Vec<f64> {
        let logits = product(x, &self.router, HIDDEN);
        let mut chosen: Vec<_> = (0..SHAPE.experts).collect();
        chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        chosen.truncate(SHAPE.top_k);
        let total: f64 = chosen.iter().map(|&expert| logits[expert].exp()).sum();
        let (mut out, size) = (vec![0.0; HIDDEN], INNER * HIDDEN);
        for expert in chosen {
            let gate_up = product(x, &self.gate_up[2 * expert * size..][..2 * size], HIDDEN);
            let activated: Vec<_> =
                activate(&gate_up, Activation::Silu).into_iter().map(bf16::from_f64).collect();
            let down = product(&activated, &self.down[expert * size..][..size], INNER);
            out.iter_mut().zip(down).for_each(|(out, y)| *out += y * logits[expert].exp() / total);
        }
        out
    }
}

fn check(rig: &Rig) {
    let (stream, layer, mut scratch) = (&rig.stream, Layer::new(), Scratch::default());
    let weights = MoeWeights {
        router: matrix(rig, &layer.router, SHAPE.experts, HIDDEN),
        normalize: true,
        expert_scales: None,
        held: 0..SHAPE.experts,
        gate_up: matrix(rig, &layer.gate_up, 2 * INNER, HIDDEN),
        activation: Activation::Silu,
        down: matrix(rig, &layer.down, HIDDEN, INNER),
    };
    let experts = Experts::new(&rig.loader, &mut scratch, SHAPE, weights, room_for(TOKENS));
    scratch.allocate(stream).unwrap();
    let run = |x: &[bf16]| {
        let [input, out] = [(); 2].map(|()| poisoned(rig, room_for(TOKENS) * HIDDEN * 2));
        input.write(stream, x).unwrap();
        let (tokens, input) = (x.len() / HIDDEN, input.address());
        let rows = Rows { tokens, live: None, x: input, scored: input, follows_gemm: false };
        experts.route(stream, rows).unwrap();
        experts.multiply(stream, rows).unwrap();
        experts.combine(stream, tokens, None, out.address()).unwrap();
        out.read::<bf16>(stream, 0, x.len()).unwrap()
    };

    // With this seed, no choice is so close that float32 and float64 could differ on it.
    let x = noise(5, TOKENS * HIDDEN, 1.0);
    let all = run(&x);
    x.par_chunks(HIDDEN).zip(all.par_chunks(HIDDEN)).enumerate().for_each(|(token, (x, got))| {
        let error = relative_error(got.iter().map(|y| y.to_f32()), &layer.reference(x));
        assert!(error < 1e-2, "token {token} is off by {error}");
    });
    for tokens in [1, 2, 9, 33, 200, 600] {
        assert!(run(&x[..tokens * HIDDEN]) == all[..tokens * HIDDEN], "{tokens} tokens");
    }

    // Every token on the same experts, beside one whose logits are NaN.
    let crowded = run(&[x[..HIDDEN].repeat(300), vec![bf16::NAN; HIDDEN]].concat());
    assert!(crowded.chunks(HIDDEN).take(300).all(|got| got == &all[..HIDDEN]));
}

#[test]
fn experts_are_right_and_the_same_in_any_batch() {
    [false, true].map(rig).iter().for_each(check);
}
