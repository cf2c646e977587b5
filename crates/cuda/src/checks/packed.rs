//! Packed weights give the bits of their widened copy, on every kernel.

use baton_model::{Activation, PackedFormat, Weight};
use half::bf16;

use super::{bf16_matrix, fp8_noise, gating, gemm::invariant_gemm, poisoned, relative_error, rig};
use crate::{
    linear::{
        Format, Fp8Use, Join, Linear, Matrix, Operands, Output, Problem, Use,
        packed::{Packed, Tile},
        room_for,
    },
    rig::{Rig, noise, packed_noise},
    runtime::Buffer,
};

pub const fn int(bits: u32, group: usize, symmetric: bool) -> PackedFormat {
    PackedFormat::Int { bits, group, symmetric }
}

/// Rows of x, of each of two parts, and columns. The last has blocks that hand on their sums.
const SHAPES: [[usize; 3]; 4] = [[1, 8, 256], [7, 136, 1280], [100, 1000, 768], [1100, 2200, 4096]];

/// With NaN past its rows.
fn input(rig: &Rig, m: usize, k: usize) -> Buffer {
    let x = poisoned(rig, room_for(m) * k * 2);
    x.write(&rig.stream, &noise(1, m * k, 1.0)).unwrap();
    x
}

/// Runs a whole [`Gemm`](crate::linear::Gemm), with whichever method it chooses.
fn multiply(rig: &Rig, m: usize, x: &Buffer, w: &Matrix, output: Output) -> Vec<bf16> {
    let (stream, gemm) = (&rig.stream, invariant_gemm(rig, &[Use::new(w, output, m)]));
    let [out, spare] = [(); 2].map(|()| poisoned(rig, room_for(m) * w.n * 2));
    if output == Output::Bf16 {
        gemm.multiply(stream, m, x.address(), w, out.address(), output).unwrap();
        return out.read(stream, 0, m * w.n).unwrap();
    }
    let gate_up = (&Linear { matrix: w.clone(), bias: None }, gating(Activation::Silu));
    gemm.multiply_and_activate(stream, m, x.address(), gate_up, spare.address(), out.address())
        .unwrap();
    out.read(stream, 0, m * w.n / 2).unwrap()
}

fn widened(rig: &Rig, parts: &[Weight; 2], join: Join) -> Matrix {
    let (&[rows, k], [first, second]) = (parts[0].shape(), parts.each_ref().map(Weight::to_bf16))
    else {
        unreachable!("a weight is a matrix")
    };
    let run = if join == Join::Interleaved { 8 * k } else { rows * k };
    let joined: Vec<_> =
        first.chunks(run).zip(second.chunks(run)).flat_map(<[_; 2]>::from).collect();
    bf16_matrix(rig, &joined.concat(), 2 * rows, k)
}

/// Runs every tile, and returns the bits that they agree on.
fn on_every_tile(rig: &Rig, m: usize, x: &Buffer, w: &Matrix, output: Output) -> Vec<bf16> {
    let (Rig { stream, loader }, Format::Packed(packing)) = (rig, w.format) else {
        panic!("{:?}", w.format)
    };
    let (mut packed, tiles) = (Packed::default(), || Tile::all(loader.kernel_set));
    tiles().try_for_each(|tile| packed.request(loader, packing, w.k, tile)).unwrap();
    loader.load_all().unwrap();
    let (problem, mut first) = (Problem::new(m, w, output), None);
    let count = m * if output == Output::Activated { w.n / 2 } else { w.n };
    for tile in tiles() {
        let out = poisoned(rig, 2 * count + 16);
        packed.run(stream, problem, tile, Operands::new(x.address(), w, out.address())).unwrap();
        let mut got: Vec<bf16> = out.read(stream, 0, count + 8).unwrap();
        assert!(got.drain(count..).all(bf16::is_nan), "{problem:?} {tile:?} wrote past its end");
        assert!(*first.get_or_insert_with(|| got.clone()) == got, "{problem:?} {tile:?}");
    }
    first.unwrap()
}

fn check(weight: impl Fn(u64, [usize; 2]) -> Weight) {
    let rigs = [false, true].map(rig);
    for [m, rows, k] in SHAPES {
        let (parts, x) = ([0, 1].map(|seed| weight(seed, [rows, k])), input(&rigs[0], m, k));
        for (join, output) in
            [(Join::Stacked, Output::Bf16), (Join::Interleaved, Output::Activated)]
        {
            let want = multiply(&rigs[0], m, &x, &widened(&rigs[0], &parts, join), output);
            assert!(want.iter().any(|&y| y != bf16::ZERO));
            for rig in &rigs {
                let w = rig.upload(&[parts.to_vec()], join, Fp8Use::None).unwrap();
                assert!(
                    on_every_tile(rig, m, &x, &w, output) == want,
                    "{:?}",
                    Problem::new(m, &w, output)
                );
            }
        }
    }
}

fn assert_close(got: &[bf16], want: &[bf16]) {
    let want: Vec<_> = want.iter().map(|y| y.to_f64()).collect();
    let error = relative_error(got.iter().map(|y| y.to_f32()), &want);
    assert!(error < 1e-3, "off by {error}");
}

fn check_formats(formats: &[PackedFormat]) {
    formats.iter().for_each(|&format| check(|seed, shape| packed_noise(seed, format, shape, None)));
}

#[test]
fn int4_has_the_bits_of_its_widened_copy() {
    check_formats(&[int(4, 128, true), int(4, 32, false)]);
}

#[test]
fn int8_has_the_bits_of_its_widened_copy() {
    check_formats(&[int(8, 64, true), int(8, 256, false)]);
}

#[test]
fn fp4_has_the_bits_of_its_widened_copy() {
    check_formats(&[PackedFormat::Mxfp4, PackedFormat::Nvfp4]);
}

#[test]
fn fp8_has_the_bits_of_its_widened_copy() {
    check(|seed, shape| fp8_noise(seed, shape, [128, 128]));
}

/// The sizes give blocks a segment each, a share of the chunks, and whole tiles.
#[test]
fn segments_add_up_alike_whoever_sums_them() {
    let (rig, k) = (&rig(false), 8320);
    let parts = [0, 1].map(|seed| packed_noise(seed, int(4, 128, true), [1400, k], None));
    let (x, w) =
        (input(rig, 1300, k), rig.upload(&[parts.to_vec()], Join::Stacked, Fp8Use::None).unwrap());
    let all = on_every_tile(rig, 1300, &x, &w, Output::Bf16);
    assert_close(
        &all,
        &multiply(rig, 1300, &x, &widened(rig, &parts, Join::Stacked), Output::Bf16),
    );
    for m in [1, 30, 200] {
        assert!(on_every_tile(rig, m, &x, &w, Output::Bf16) == all[..m * w.n], "{m} rows");
    }
}

/// The sum then goes in another order than that of the widened copy.
#[test]
fn shuffled_columns_meet_their_inputs() {
    let [m, rows, k] = [70, 136, 1280];
    let parts = [0, 1].map(|seed| packed_noise(seed, int(4, 64, false), [rows, k], Some(7)));
    for rig in &[false, true].map(rig) {
        let x = input(rig, m, k);
        let want = multiply(rig, m, &x, &widened(rig, &parts, Join::Stacked), Output::Bf16);
        let w = rig.upload(&[parts.to_vec()], Join::Stacked, Fp8Use::None).unwrap();
        assert!(w.column_order.is_some());
        let got = multiply(rig, m, &x, &w, Output::Bf16);
        assert_close(&got, &want);
        assert!(multiply(rig, 1, &x, &w, Output::Bf16) == got[..w.n]);
    }
}
