//! The adapters' kernels, on matmuls that are wide enough for several splits and spans.

use std::sync::Arc;

use baton_core::{AdapterLimits, AdapterSlot, AdapterWeights, LowRank, StepPlan};
use baton_model::{self as model, Origin, Stride, Tensor};
use half::bf16;

use super::{gating, gemm::activate, poisoned, relative_error, rig};
use crate::{
    adapters::{Adapters, Copies, Sites},
    linear::{Join, Output},
    rig::{noise, row},
    runtime::{Buffer, Scratch},
    step::Limits,
};

/// More than a pass of small tiles has.
const ROWS: usize = 270;
/// Of each adapter's parts. Zero leaves a part alone.
const RANKS: [[usize; 3]; 3] = [[16, 16, 16], [1, 0, 40], [0, 33, 0]];

fn floats(seed: u64, count: usize, scale: f32) -> Vec<f32> {
    noise(seed, count, scale).into_iter().map(f32::from).collect()
}

fn adapter_of(row: usize) -> Option<usize> {
    Some(row * row % 7 % 4).filter(|&index| index < RANKS.len()).filter(|_| row % 5 != 2)
}

fn part(index: usize, outputs: usize, inputs: usize) -> model::Linear {
    let strides = vec![Stride { first: 0, step: 1, len: outputs }];
    let (module, shape) = (index.to_string().into(), [outputs, inputs]);
    let origin = Some(Origin { module, shape, strides, is_transposed: false });
    model::Linear { origin, ..Tensor::from_f32(&vec![0.0; outputs * inputs], &shape).into() }
}

fn adapter(index: usize, outputs: &[usize], inputs: usize) -> AdapterWeights {
    let parts = outputs.iter().zip(RANKS[index]).enumerate().filter(|(_, (_, rank))| *rank > 0);
    let updates = parts.map(|(part, (&outputs, rank))| {
        let seed = (10 * index + part) as u64;
        let a = floats(seed, rank * inputs, (inputs as f32).sqrt().recip()).into();
        let b = floats(!seed, rank * outputs, 0.5).into();
        (part.to_string().into(), LowRank { rank, scale: 0.75, a, b })
    });
    AdapterWeights(updates.collect())
}

/// One row of the matmul's output, with its updates.
fn reference(
    weights: Option<&AdapterWeights>,
    (outputs, join): (&[usize], Join),
    x: &[f32],
    y: &[f32],
) -> Vec<f64> {
    let mut y = Vec::from_iter(y.iter().map(|&y| f64::from(y)));
    for (module, update) in weights.iter().flat_map(|weights| &weights.0) {
        let part: usize = module.parse().unwrap();
        for (a, b) in update.a.chunks(x.len()).zip(update.b.chunks(outputs[part])) {
            let sum: f64 = a.iter().zip(x).map(|(a, x)| f64::from(a * x)).sum();
            for (column, &b) in b.iter().enumerate() {
                y[join.place(outputs, part, column)] += sum * f64::from(update.scale * b);
            }
        }
    }
    y
}

fn check(inputs: usize, outputs: &[usize], output: Output) {
    let (rig, mut scratch, width) = (rig(false), Scratch::default(), outputs.iter().sum::<usize>());
    let (stream, limits) = (&rig.stream, AdapterLimits { slots: 3, max_rank: 40 });
    let parts = Vec::from_iter(outputs.iter().enumerate().map(|(at, &n)| part(at, n, inputs)));
    let mut sites = Sites::new(limits, &Limits::plain(ROWS, ROWS, 0, 0), &mut scratch);
    let copies = Copies::one(&Vec::from_iter(&parts));
    let site = sites.add(&rig.loader, &mut scratch, copies, output, ROWS);
    scratch.allocate(stream).unwrap();
    let mut adapters = Adapters::new(stream.gpu(), sites).unwrap();
    let weights = Vec::from_iter((0..RANKS.len()).map(|at| Arc::new(adapter(at, outputs, inputs))));
    let (x, y) = (floats(100, ROWS * inputs, 1.0), floats(101, ROWS * width, 1.0));
    let in_bf16 = |values: &[f32]| {
        let values = Vec::from_iter(values.iter().copied().map(bf16::from_f32));
        Buffer::holding(stream, &values).unwrap()
    };
    let result_width = if output == Output::Activated { width / 2 } else { width };

    let mut run = |rows: usize| -> Vec<f32> {
        let mut plan = StepPlan::default();
        plan.rows.extend((0..rows).map(|slot| row(slot, 0, 1, [])));
        plan.adapters.loads.extend((0..).map(AdapterSlot).zip(weights.iter().cloned()));
        plan.adapters.rows.extend((0..rows).map(|at| Some(AdapterSlot(adapter_of(at)? as u32))));
        adapters.send(stream, &plan, [rows; 2], 0).unwrap();
        let (x, y, tiles) =
            (in_bf16(&x[..rows * inputs]), &y[..rows * width], site.tiles(rows, false));
        site.shrink(stream, tiles, site.input(x.address()), false).unwrap();
        if output == Output::F32 {
            let y = Buffer::holding(stream, y).unwrap();
            site.expand(stream, tiles, site.output(y.address())).unwrap();
            return y.read(stream, 0, rows * width).unwrap();
        }
        let (y, activated) = (in_bf16(y), poisoned(&rig, rows * width));
        let result = if output == Output::Activated {
            let (gate_up, activation) = ((y.address(), None), gating(model::Activation::Silu));
            site.activate(stream, tiles, gate_up, activation, activated.address()).unwrap();
            &activated
        } else {
            site.expand(stream, tiles, site.output(y.address())).unwrap();
            &y
        };
        let values: Vec<bf16> = result.read(stream, 0, rows * result_width).unwrap();
        values.into_iter().map(f32::from).collect()
    };

    let all = run(ROWS);
    for at in (0..ROWS).filter(|at| at % 13 == 0 || *at >= ROWS - 7) {
        let join = if output == Output::Activated { Join::Interleaved } else { Join::Stacked };
        let (x, y) = (&x[at * inputs..][..inputs], &y[at * width..][..width]);
        let want = reference(adapter_of(at).map(|it| &*weights[it]), (outputs, join), x, y);
        let want = if output == Output::Activated {
            activate(&want, gating(model::Activation::Silu))
        } else {
            want
        };
        let error = relative_error(all[at * result_width..][..result_width].iter().copied(), &want);
        assert!(error < 0.008, "{outputs:?} in {output:?}: row {at} is off by {error}");
    }
    for rows in [1, 30, 256] {
        assert!(run(rows) == all[..rows * result_width], "{outputs:?} in {output:?}: {rows} rows");
    }
}

#[test]
fn updates_agree_with_float64_and_have_the_same_bits_in_any_tile() {
    check(2312, &[2632, 72, 8], Output::Bf16);
    check(72, &[4680, 4680], Output::Activated);
    check(5128, &[67, 3], Output::F32);
}
