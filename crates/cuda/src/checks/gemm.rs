use std::f64::consts::FRAC_2_PI;

use baton_model::Activation::{ClampedSwiglu, GeluTanh, Silu};
use half::bf16;

use super::{bf16_matrix, gating, poisoned, relative_error, rig};
use crate::{
    linear::{
        Gemm, Linear, Operand, Operands, Output, Problem, Use,
        probe::{self, Probe},
        room_for,
        tile::Tile,
    },
    rig::{Rig, noise},
    runtime::{
        Buffer,
        kernels::activation::{Activation, Gate},
    },
};

/// Of interleaved gate and up.
pub fn activate(row: &[f64], activation: Activation) -> Vec<f64> {
    let limit = f64::from(activation.limit);
    let gated = |x: f64, up: f64| match activation.gate {
        Gate::Silu => x / (1.0 + (-x).exp()) * up,
        Gate::GeluTanh => {
            x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
        }
        Gate::ClampedSwiglu => {
            x.min(limit) / (1.0 + (-1.702 * x.min(limit)).exp()) * (up.clamp(-limit, limit) + 1.0)
        }
    };
    row.chunks(16).flat_map(|run| (0..8).map(move |i| gated(run[i], run[8 + i]))).collect()
}

pub fn invariant_gemm(rig: &Rig, uses: &[Use]) -> Gemm {
    let mut gemm = Gemm::new(&rig.loader, uses).unwrap();
    gemm.choose_methods(&rig.stream, uses, true).unwrap();
    gemm
}

pub fn reference(x: &[bf16], w: &[bf16], k: usize) -> Vec<f64> {
    let dot = |a: &[bf16], b: &[bf16]| a.iter().zip(b).map(|(a, b)| a.to_f64() * b.to_f64()).sum();
    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(x, w))).collect()
}

#[test]
fn every_tile_gives_the_same_right_bits() {
    let rig = &rig(false);
    let tiled = rig.tiles_of_every_width(Operand::Bf16).unwrap();
    let few_rows = [(1, 48, 64), (1, 272, 1216), (2, 80, 320), (3, 48, 128), (4, 272, 1024)];
    let whole_boxes = [(7, 272, 1216), (100, 80, 320), (256, 4400, 128)];
    let ragged =
        [(5, 272, 1160), (33, 4400, 72), (100, 80, 2056), (131, 264, 1160), (2300, 528, 40)];
    for (m, n, k) in few_rows.into_iter().chain(whole_boxes).chain(ragged) {
        let (x, w) = (noise(1, m * k, 1.0), noise(2, n * k, 1.0));
        let want = reference(&x, &w, k);
        let (values, x) = (x, poisoned(rig, room_for(m) * k * 2));
        x.write(&rig.stream, &values).unwrap();
        let w = &bf16_matrix(rig, &w, n, k);
        let problem = Problem::new(m, w, Output::F32);
        let mut first = None;
        for tile in Tile::candidates(problem) {
            let out = poisoned(rig, (m + 1) * n * 4);
            let at = Operands::new(x.address(), w, out.address());
            tiled.run(&rig.stream, problem, tile, at).unwrap();
            let mut got: Vec<f32> = out.read(&rig.stream, 0, (m + 1) * n).unwrap();
            assert!(got.drain(m * n..).all(f32::is_nan), "{problem:?} {tile:?} wrote past its end");
            let error = relative_error(got.iter().copied(), &want);
            assert!(error < 1e-5, "{problem:?} {tile:?} is off by {error}");
            assert!(*first.get_or_insert_with(|| got.clone()) == got, "{problem:?} {tile:?}");
        }
    }
}

/// Their blocks end right after their last signals, and at different times.
#[test]
fn short_matmuls_survive_a_long_run() {
    let rig = &rig(false);
    let (stream, tiled) = (&rig.stream, rig.tiles_of_every_width(Operand::Bf16).unwrap());
    for (m, n, k) in [(2, 576, 576), (24, 960, 576), (48, 4400, 64), (144, 576, 1536)] {
        let (x, w) = (noise(1, room_for(m) * k, 1.0), noise(2, n * k, 1.0));
        let want = reference(&x[..m * k], &w, k);
        let (x, w) = (Buffer::holding(stream, &x).unwrap(), &bf16_matrix(rig, &w, n, k));
        let out = poisoned(rig, m * n * 4);
        let at = Operands::new(x.address(), w, out.address());
        let problem = Problem::new(m, w, Output::F32);
        let tiles: Vec<_> = Tile::candidates(problem).filter(|tile| tile.n <= 64).collect();
        let run = |&tile| tiled.run(stream, problem, tile, at);
        let graph = stream.capture(|| tiles.iter().cycle().take(500).try_for_each(run)).unwrap();
        (0..50).try_for_each(|_| graph.replay(stream)).unwrap();
        let error = relative_error(out.read::<f32>(stream, 0, m * n).unwrap(), &want);
        assert!(error < 1e-5, "{problem:?} is off by {error}");
    }
}

/// Every row of x is the same, so every row of every size must be, whichever method made it.
fn check_invariance(rig: &Rig, n: usize, k: usize, activation: Option<Activation>) {
    const ROWS_MAX: usize = 2500;
    let stream = &rig.stream;
    let (row, weights) = (noise(3, k, 1.0), noise(4, n * k, 0.02));
    let x = Buffer::holding(stream, &row.repeat(room_for(ROWS_MAX))).unwrap();
    let linear = &Linear { matrix: bf16_matrix(rig, &weights, n, k), bias: None };
    // A bias takes the activation to a kernel of its own, as cuBLASLt does at some sizes.
    let zeros = Some(Buffer::zeroed(stream, 4 * n).unwrap().into());
    let linears = [linear, &Linear { matrix: linear.matrix.clone(), bias: zeros }];
    let (w, output) = (&linear.matrix, activation.map_or(Output::Bf16, |_| Output::Activated));
    let gemm = invariant_gemm(rig, &[Use::new(w, output, ROWS_MAX)]);

    let mut want = reference(&row, &weights, k);
    if let Some(activation) = activation {
        want = activate(&want, activation);
    }
    let mut first = None;
    let sizes = [1, 3, 8, 17, 64, 65, 128, 160, 250, 513, ROWS_MAX];
    for (rows, linear) in sizes.into_iter().zip(linears.into_iter().cycle()) {
        let [scratch, out] = [(); 2].map(|()| poisoned(rig, room_for(rows) * n * 2));
        match activation {
            Some(activation) => {
                let w = (linear, activation);
                gemm.multiply_and_activate(
                    stream,
                    rows,
                    x.address(),
                    w,
                    scratch.address(),
                    out.address(),
                )
            }
            None => gemm.multiply(stream, rows, x.address(), w, out.address(), output),
        }
        .unwrap();
        for got in out.read::<bf16>(stream, 0, rows * want.len()).unwrap().chunks(want.len()) {
            assert!(
                first.get_or_insert_with(|| got.to_vec()) == got,
                "{rows} x {n} x {k} {output:?}"
            );
        }
    }
    let error = relative_error(first.unwrap().into_iter().map(bf16::to_f32), &want);
    assert!(error < 6e-3, "{n} x {k} {output:?} is off by {error}");
}

#[test]
fn a_row_has_the_same_bits_at_every_size() {
    for rig in [false, true].map(rig) {
        check_invariance(&rig, 4096, 14336, None);
        check_invariance(&rig, 1032, 1048, None);
        for activation in [Silu, GeluTanh, ClampedSwiglu { limit: 0.5 }] {
            check_invariance(&rig, 3072, 576, Some(gating(activation)));
        }
    }
}

#[test]
fn the_probe_notices_one_wrong_bit_in_any_row() {
    let (rig, m, n, k) = (&rig(false), 304, 64, 64);
    let (stream, output) = (&rig.stream, Output::Bf16);
    let usage = Use::new(&bf16_matrix(rig, &noise(0, n * k, 1.0), n, k), output, m);
    let mut probe = Probe::new(stream, &probe::kernel(&rig.loader), &usage).unwrap();
    let mut agrees = |wrong_row: Option<usize>| {
        let mut values = vec![7u16; m * n];
        wrong_row.into_iter().for_each(|row| values[row * n + n - 1] ^= 1);
        let problem = Problem::new(m, &usage.w, output);
        probe.agrees(stream, problem, |_, out| out.write(stream, &values)).unwrap()
    };
    assert_eq!(
        [None, Some(0), Some(8), Some(m - 1), None].map(&mut agrees),
        [true, false, false, false, true]
    );
}
