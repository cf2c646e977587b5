use std::f64::consts::FRAC_2_PI;

use float8::F8E4M3;
use half::bf16;

use super::{poisoned, relative_error, rig};
use crate::{
    linear::{
        Gemm, Linear, Matrix, Operands, Output, Problem, Use,
        probe::{self, Probe},
        quantize::{Quantizer, WeightQuantizer, row_bytes},
        room_for,
        tile::Tile,
        tiled::{Input, Tiled},
    },
    rig::{Rig, noise},
    runtime::{Buffer, kernels::activation::Activation},
};

/// Of interleaved gate and up.
pub fn activate(row: &[f64], activation: Activation) -> Vec<f64> {
    let activated = |x: f64| match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    row.chunks(16).flat_map(|run| (0..8).map(move |i| activated(run[i]) * run[8 + i])).collect()
}

pub fn matrix(rig: &Rig, values: &[bf16], n: usize, k: usize) -> Matrix {
    Matrix { buffer: Buffer::holding(&rig.stream, values).unwrap().into(), n, k, fp8: false }
}

fn invariant_gemm(rig: &Rig, w: &Matrix, output: Output, rows_max: usize) -> Gemm {
    let uses = [Use { w: w.clone(), output, rows_max }];
    let mut gemm = Gemm::new(&rig.loader, &uses).unwrap();
    gemm.choose_methods(&rig.stream, &uses, true).unwrap();
    gemm
}

pub fn reference(x: &[bf16], w: &[bf16], k: usize) -> Vec<f64> {
    let dot = |a: &[bf16], b: &[bf16]| a.iter().zip(b).map(|(a, b)| a.to_f64() * b.to_f64()).sum();
    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(x, w))).collect()
}

#[test]
fn every_tile_gives_the_same_right_bits() {
    let rig = &rig(false);
    let tiled = Tiled::of_every_width(&rig.loader);
    rig.loader.load_all().unwrap();
    let whole_boxes = [(1, 48, 64), (7, 272, 1216), (100, 80, 320), (256, 4400, 128)];
    let ragged =
        [(5, 272, 1160), (33, 4400, 72), (100, 80, 2056), (131, 264, 1160), (2300, 528, 40)];
    for (m, n, k) in whole_boxes.into_iter().chain(ragged) {
        let (x, w) = (noise(1, m * k, 1.0), noise(2, n * k, 1.0));
        let want = reference(&x, &w, k);
        let (values, x) = (x, poisoned(rig, room_for(m) * k * 2));
        x.write(&rig.stream, &values).unwrap();
        let w = Buffer::holding(&rig.stream, &w).unwrap();
        let problem = Problem { m, n, k, output: Output::F32, fp8: false };
        let mut first = None;
        for tile in Tile::candidates(problem) {
            let out = poisoned(rig, (m + 1) * n * 4);
            let at = Operands { x: x.address(), w: w.address(), out: out.address() };
            tiled.run(&rig.stream, problem, tile, at, Input::Rows).unwrap();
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
    let (stream, tiled) = (&rig.stream, Tiled::of_every_width(&rig.loader));
    rig.loader.load_all().unwrap();
    for (m, n, k) in [(2, 576, 576), (24, 960, 576), (48, 4400, 64), (144, 576, 1536)] {
        let (x, w) = (noise(1, room_for(m) * k, 1.0), noise(2, n * k, 1.0));
        let want = reference(&x[..m * k], &w, k);
        let [x, w] = [x, w].map(|values| Buffer::holding(stream, &values).unwrap());
        let out = poisoned(rig, m * n * 4);
        let at = Operands { x: x.address(), w: w.address(), out: out.address() };
        let problem = Problem { m, n, k, output: Output::F32, fp8: false };
        let tiles: Vec<_> = Tile::candidates(problem).filter(|tile| tile.n <= 64).collect();
        let run = |&tile| tiled.run(stream, problem, tile, at, Input::Rows);
        let graph = stream.capture(|| tiles.iter().cycle().take(500).try_for_each(run)).unwrap();
        (0..50).try_for_each(|_| graph.replay(stream)).unwrap();
        let error = relative_error(out.read::<f32>(stream, 0, m * n).unwrap(), &want);
        assert!(error < 1e-5, "{problem:?} is off by {error}");
    }
}

/// Every row of x is the same, so every row of every size must be, whichever method made it.
fn check_invariance(rig: &Rig, n: usize, k: usize, output: Output) {
    const ROWS_MAX: usize = 2500;
    let stream = &rig.stream;
    let (row, weights) = (noise(3, k, 1.0), noise(4, n * k, 0.02));
    let x = Buffer::holding(stream, &row.repeat(room_for(ROWS_MAX))).unwrap();
    let linear = &Linear { matrix: matrix(rig, &weights, n, k), bias: None };
    let (w, gemm) = (&linear.matrix, invariant_gemm(rig, &linear.matrix, output, ROWS_MAX));

    let mut want = reference(&row, &weights, k);
    if let Some(activation) = output.activation() {
        want = activate(&want, activation);
    }
    let mut first = None;
    for rows in [1, 3, 8, 17, 64, 65, 128, 250, 513, ROWS_MAX] {
        let [scratch, out] = [(); 2].map(|()| poisoned(rig, room_for(rows) * n * 2));
        match output {
            Output::Activated(activation) => {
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
            _ => gemm.multiply(stream, rows, x.address(), w, out.address(), output),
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
        check_invariance(&rig, 4096, 14336, Output::Bf16);
        check_invariance(&rig, 1032, 1048, Output::Bf16);
        check_invariance(&rig, 3072, 576, Output::Activated(Activation::Silu));
        check_invariance(&rig, 3072, 576, Output::Activated(Activation::GeluTanh));
    }
}

#[test]
fn the_probe_notices_one_wrong_bit_in_any_row() {
    let (rig, m, n, k) = (&rig(false), 304, 64, 64);
    let (stream, output) = (&rig.stream, Output::Bf16);
    let usage = Use { w: matrix(rig, &noise(0, n * k, 1.0), n, k), output, rows_max: m };
    let mut probe = Probe::new(stream, &probe::kernel(&rig.loader), &usage).unwrap();
    let mut agrees = |wrong_row: Option<usize>| {
        let mut values = vec![7u16; m * n];
        wrong_row.into_iter().for_each(|row| values[row * n + n - 1] ^= 1);
        let problem = Problem { m, n, k, output, fp8: false };
        probe.agrees(stream, problem, |_, out| out.write(stream, &values)).unwrap()
    };
    assert_eq!(
        [None, Some(0), Some(8), Some(m - 1), None].map(&mut agrees),
        [true, false, false, false, true]
    );
}

/// Rows differ in size by orders of magnitude, so a scale on the wrong one shows.
fn uneven_rows(seed: u64, rows: usize, k: usize) -> Vec<bf16> {
    let row = |row| noise(seed + row as u64, k, 3f32.powi(row as i32 % 7 - 3));
    (0..rows).flat_map(row).collect()
}

fn fp8_weights(rig: &Rig, values: &[bf16], k: usize) -> Matrix {
    let (stream, n) = (&rig.stream, values.len() / k);
    let (plain, w) =
        (Buffer::holding(stream, values).unwrap(), Matrix::empty(stream, n, n, k, true).unwrap());
    WeightQuantizer::new(&rig.loader).run(stream, plain.address(), &w, 0..n).unwrap();
    stream.wait().unwrap();
    w
}

#[test]
fn each_row_of_fp8_weights_gets_the_scale_that_rounds_it_best() {
    let (rig, k) = (&rig(false), 592);
    let weights = [uneven_rows(0, 99, k), vec![bf16::ZERO; k]].concat();
    let w = fp8_weights(rig, &weights, k);
    let bytes: Vec<u8> = w.buffer.read(&rig.stream, 0, w.n * k).unwrap();
    let scales: Vec<f32> = w.buffer.read(&rig.stream, w.scales_at(0), w.n).unwrap();
    for ((row, bytes), scale) in weights.chunks(k).zip(bytes.chunks(k)).zip(scales) {
        let row = || row.iter().map(|x| x.to_f32());
        let squared = |x: f32, rounded: F8E4M3, scale: f32| (x - rounded.to_f32() * scale).powi(2);
        let got: f32 =
            row().zip(bytes).map(|(x, &bits)| squared(x, F8E4M3::from_bits(bits), scale)).sum();
        let smallest = row().map(f32::abs).fold(1e-20, f32::max) / 448.0;
        for other in (0..32u8).map(|step| smallest * (f32::from(step) / 32.0).exp2()) {
            let error: f32 = row().map(|x| squared(x, F8E4M3::from_f32(x / other), other)).sum();
            assert!(got <= 1.01 * error, "{got} with {scale}, but {error} with {other}");
        }
    }
}

#[test]
fn fp8_matmuls_are_close_and_the_same_at_every_size() {
    const ROWS: usize = 300;
    let rig = &rig(false);
    let (stream, quantizer) = (&rig.stream, Quantizer::new(&rig.loader));
    for (n, k) in [(4104, 1040), (512, 14336)] {
        let (x, w) = (uneven_rows(0, ROWS, k), uneven_rows(1 << 20, n, k));
        let want = reference(&x, &w, k);
        let (x, x_scaled) = (
            Buffer::holding(stream, &x).unwrap(),
            poisoned(rig, room_for(ROWS) * row_bytes(k, true)),
        );
        quantizer.run(stream, ROWS, k, x.address(), x_scaled.address()).unwrap();
        let (w, output) = (&fp8_weights(rig, &w, k), Output::F32);
        let gemm = invariant_gemm(rig, w, output, ROWS);
        let run = |rows| {
            let out = poisoned(rig, room_for(rows) * n * 4);
            gemm.multiply(stream, rows, x_scaled.address(), w, out.address(), output).unwrap();
            out.read::<f32>(stream, 0, rows * n).unwrap()
        };
        let all = run(ROWS);
        for (got, want) in all.chunks(n).zip(want.chunks(n)) {
            let error = relative_error(got.iter().copied(), want);
            assert!(error < 0.06, "{n} x {k} is off by {error}");
        }
        for rows in [1, 8, 17, 64, 130] {
            assert!(run(rows) == all[..rows * n], "{rows} x {n} x {k}");
        }
    }
}

#[test]
fn fp8_matmuls_quantize_a_lone_row_as_they_would_among_others() {
    let rig = &rig(false);
    let stream = &rig.stream;
    let fitting = [(4096, 4096), (576, 1536), (4104, 1040), (48, 16), (128, 400)];
    let (too_long, too_many_tiles) = ((512, 14336), (40_000, 256));
    for (n, k) in fitting.into_iter().chain([too_long, too_many_tiles]) {
        let x = Buffer::holding(stream, &uneven_rows(0, 2, k)).unwrap();
        let w = &fp8_weights(rig, &uneven_rows(1 << 20, n, k), k);
        let gemm = invariant_gemm(rig, w, Output::Bf16, 2);
        let [(alone, alone_scratch), (among_others, scratch)] = [1, 2].map(|rows| {
            let scratch = poisoned(rig, room_for(rows) * row_bytes(k, true));
            let out = poisoned(rig, room_for(rows) * n * 2);
            gemm.quantize_and_multiply(
                stream,
                rows,
                x.address(),
                w,
                scratch.address(),
                out.address(),
            )
            .unwrap();
            (out.read::<bf16>(stream, 0, n).unwrap(), scratch.read::<u8>(stream, 0, k).unwrap())
        });
        assert!(alone == among_others, "{n} x {k}");
        assert_eq!(alone_scratch != scratch, fitting.contains(&(n, k)), "{n} x {k}");
    }
}
