use half::bf16;

use super::{poisoned, relative_error, rig};
use crate::{
    driver::{Address, Buffer},
    product::{Operands, Output, Problem, Products, Use, room_for, tile::Tile, tiled::Tiled},
    quantize::{Quantizer, row_bytes},
    rig::{Rig, noise},
    weights::Matrix,
};

/// Of interleaved gate and up.
pub fn activate(row: &[f64]) -> Vec<f64> {
    let swiglu = |run: &[f64], i: usize| run[i] / (1.0 + (-run[i]).exp()) * run[8 + i];
    row.chunks(16).flat_map(|run| (0..8).map(move |i| swiglu(run, i))).collect()
}

pub fn reference(x: &[bf16], w: &[bf16], k: usize) -> Vec<f64> {
    let dot = |a: &[bf16], b: &[bf16]| a.iter().zip(b).map(|(a, b)| a.to_f64() * b.to_f64()).sum();
    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(x, w))).collect()
}

#[test]
fn every_tile_gives_the_same_right_bits() {
    let rig = &rig(false);
    let tiled = Tiled::of_every_width(rig.loader()).unwrap();
    for (m, n, k) in [(1, 48, 64), (5, 272, 1160), (33, 4400, 72), (100, 80, 2056), (2300, 528, 40)]
    {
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
            tiled.run(&rig.stream, problem, tile, at, None).unwrap();
            let mut got: Vec<f32> = out.read(&rig.stream, 0, (m + 1) * n).unwrap();
            assert!(got.drain(m * n..).all(f32::is_nan), "{problem:?} {tile:?} wrote past its end");
            let error = relative_error(got.iter().copied(), &want);
            assert!(error < 1e-5, "{problem:?} {tile:?} is off by {error}");
            assert!(*first.get_or_insert_with(|| got.clone()) == got, "{problem:?} {tile:?}");
        }
    }
}

/// Every row of x is the same, so every row of every size must be, whichever method made it.
fn check_invariance(rig: &Rig, n: usize, k: usize, output: Output) {
    const ROWS_MAX: usize = 2500;
    let stream = &rig.stream;
    let (row, weights) = (noise(3, k, 1.0), noise(4, n * k, 0.02));
    let x = Buffer::holding(stream, &row.repeat(room_for(ROWS_MAX))).unwrap();
    let w = &Matrix { buffer: Buffer::holding(stream, &weights).unwrap().into(), n, k, fp8: false };
    let products =
        Products::new(rig.loader(), stream, &[Use { w, output, rows_max: ROWS_MAX }], true)
            .unwrap();

    let mut want = reference(&row, &weights, k);
    if output == Output::Activated {
        want = activate(&want);
    }
    let mut first = None;
    for rows in [1, 3, 8, 17, 64, 65, 128, 250, 513, ROWS_MAX] {
        let [scratch, out] = [(); 2].map(|()| poisoned(rig, room_for(rows) * n * 2));
        match output {
            Output::Activated => {
                let w = (w, Address::default());
                products.multiply_and_activate(
                    stream,
                    rows,
                    x.address(),
                    w,
                    scratch.address(),
                    out.address(),
                )
            }
            _ => products.multiply(stream, rows, x.address(), w, out.address(), output),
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
        check_invariance(&rig, 3072, 576, Output::Activated);
    }
}

#[test]
fn fp8_products_are_close_and_the_same_at_every_size() {
    const ROWS: usize = 300;
    let rig = &rig(false);
    let (stream, quantizer) = (&rig.stream, Quantizer::new(rig.loader()).unwrap());
    // Rows differ in size by orders of magnitude, so a scale on the wrong one shows.
    let make = |seed, rows: usize, k| -> (Vec<bf16>, Buffer) {
        let values: Vec<_> = (0..rows)
            .flat_map(|row| noise(seed + row as u64, k, 3f32.powi(row as i32 % 7 - 3)))
            .collect();
        let (plain, scaled) = (
            Buffer::holding(stream, &values).unwrap(),
            poisoned(rig, room_for(rows) * row_bytes(k, true)),
        );
        quantizer.run(stream, rows, k, plain.address(), scaled.address()).unwrap();
        stream.wait().unwrap();
        (values, scaled)
    };
    for (n, k) in [(4104, 1040), (512, 14336)] {
        let ((x, x_scaled), (w, w_scaled)) = (make(0, ROWS, k), make(1 << 20, n, k));
        let want = reference(&x, &w, k);
        let (w, output) = (&Matrix { buffer: w_scaled.into(), n, k, fp8: true }, Output::F32);
        let products =
            Products::new(rig.loader(), stream, &[Use { w, output, rows_max: ROWS }], true)
                .unwrap();
        let run = |rows| {
            let out = poisoned(rig, room_for(rows) * n * 4);
            products.multiply(stream, rows, x_scaled.address(), w, out.address(), output).unwrap();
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
