use half::bf16;

use super::{poisoned, relative_error, rig};
use crate::{
    driver::{Address, Buffer},
    product::{
        Operands, Output, Problem, Products, TILE_WIDTHS, Use, room_for, tile::Tile, tiled::Tiled,
    },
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
    let tiled = Tiled::new(rig.loader(), TILE_WIDTHS.into()).unwrap();
    for (m, n, k) in [(1, 48, 64), (5, 272, 1160), (33, 4400, 72), (100, 80, 2056), (2300, 528, 40)]
    {
        let (x, w) = (noise(1, m * k, 1.0), noise(2, n * k, 1.0));
        let want = reference(&x, &w, k);
        let (values, x) = (x, poisoned(rig, room_for(m) * k * 2));
        x.write(&rig.stream, &values).unwrap();
        let w = Buffer::holding(&rig.stream, &w).unwrap();
        let problem = Problem { m, n, k, output: Output::F32 };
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
    let w = &Matrix { buffer: Buffer::holding(stream, &weights).unwrap().into(), n, k };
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
