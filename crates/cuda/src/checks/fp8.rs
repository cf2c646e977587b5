//! Matmuls on the FP8 tensor cores, and checkpoints that are stored in FP8.

use baton_conformance::{self as conformance, Fixture};
use baton_model::{Tensor, Weight};
use float8::F8E4M3;
use half::bf16;

use super::{
    NAN_BYTE,
    executor::{Cuda, check_each, deterministic, portable},
    fp8_noise,
    gemm::{invariant_gemm, reference},
    poisoned, relative_error, rig,
};
use crate::{
    CudaOptions, Fp8,
    linear::{
        Format, Fp8Use, Gemm, Join, Matrix, Operand, Operands, Output, Problem, Use,
        convert::Converter, room_for, tile::Tile,
    },
    rig::{Rig, noise},
    runtime::Buffer,
};

/// In log-probability. The same rounding in PyTorch costs these sensitive models 0.15 to 0.24.
const MEAN_ERROR_MAX: f64 = 0.35;

/// Rows differ in size by orders of magnitude, and so do runs within a row, so a wrong scale shows.
fn uneven_rows(seed: u64, rows: usize, k: usize) -> Vec<bf16> {
    let size =
        |row: usize, column: usize| 3f32.powi(row as i32 % 7 - (column / 128 % 3) as i32 - 2);
    let row = |row| {
        let values = noise(seed + row as u64, k, 1.0).into_iter().enumerate();
        values.map(move |(column, x)| bf16::from_f32(x.to_f32() * size(row, column)))
    };
    (0..rows).flat_map(row).collect()
}

fn rounded_to_fp8(rig: &Rig, values: &[bf16], k: usize) -> Matrix {
    let wide: Vec<_> = values.iter().map(|x| x.to_f32()).collect();
    let weight = Weight::Dense(Tensor::from_f32(&wide, &[values.len() / k, k]));
    rig.upload(&[vec![weight]], Join::Stacked, Fp8Use::AllWeights).unwrap()
}

fn multiply(rig: &Rig, gemm: &Gemm, rows: usize, x: &Buffer, w: &Matrix) -> Vec<bf16> {
    let out = poisoned(rig, room_for(rows) * w.n * 2);
    gemm.convert_and_multiply(&rig.stream, rows, x.address(), w, out.address()).unwrap();
    out.read(&rig.stream, 0, rows * w.n).unwrap()
}

#[test]
fn each_row_of_fp8_weights_gets_the_scale_that_rounds_it_best() {
    let (rig, k) = (&rig(false), 592);
    let weights = [uneven_rows(0, 99, k), vec![bf16::ZERO; k]].concat();
    let w = rounded_to_fp8(rig, &weights, k);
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

/// `values` are those that `w` stands for.
fn check_matmul(rig: &Rig, w: &Matrix, values: &[bf16], error_max: f64) {
    const ROWS: usize = 300;
    let (n, k, x) = (w.n, w.k, uneven_rows(0, ROWS, w.k));
    let (want, x) = (reference(&x, values, k), Buffer::holding(&rig.stream, &x).unwrap());
    let gemm = invariant_gemm(rig, &[Use::new(w, Output::Bf16, ROWS)]);
    let all = multiply(rig, &gemm, ROWS, &x, w);
    for (got, want) in all.chunks(n).zip(want.chunks(n)) {
        let error = relative_error(got.iter().map(|y| y.to_f32()), want);
        assert!(error < error_max, "{n} x {k} is off by {error}");
    }
    for rows in [1, 2, 3, 8, 12, 17, 32, 64, 130] {
        assert!(multiply(rig, &gemm, rows, &x, w) == all[..rows * n], "{rows} x {n} x {k}");
    }
}

#[test]
fn fp8_matmuls_are_close_and_the_same_at_every_size() {
    let rig = &rig(false);
    for (n, k) in [(4104, 1040), (512, 14336)] {
        let values = uneven_rows(1 << 20, n, k);
        check_matmul(rig, &rounded_to_fp8(rig, &values, k), &values, 0.06);
    }
}

#[test]
fn fp8_matmuls_keep_stored_scales_and_are_the_same_at_every_size() {
    let rig = &rig(false);
    for (lengths, k, block, operand) in [
        ([1024, 264], 1040, [128, 128], Operand::Fp8Blocks),
        ([128, 128], 8448, [128, 128], Operand::Fp8Blocks),
        ([1000, 264], 1040, [1, 1040], Operand::Fp8Rows),
    ] {
        let parts = [0, 1].map(|part| fp8_noise(part as u64, [lengths[part], k], block));
        let w = rig.upload(&[parts.to_vec()], Join::Stacked, Fp8Use::StoredWeights).unwrap();
        assert_eq!(w.format, Format::Plain(operand));
        check_matmul(rig, &w, &parts.map(|part| part.to_bf16()).concat(), 0.04);
    }
}

#[test]
fn every_tile_gives_the_same_bits_with_scales_in_blocks() {
    let rig = &rig(false);
    let (stream, tiled) = (&rig.stream, rig.tiles_of_every_width(Operand::Fp8Blocks).unwrap());
    for (half, k) in [(128, 256), (384, 1040), (2176, 2304)] {
        let parts = [0, 1].map(|part| fp8_noise(part, [half, k], [128, 128]));
        let w = &rig.upload(&[parts.to_vec()], Join::Interleaved, Fp8Use::StoredWeights).unwrap();
        let values = parts.map(|part| part.to_bf16());
        let runs = values[0].chunks(8 * k).zip(values[1].chunks(8 * k));
        let values: Vec<_> = runs.flat_map(|(gate, up)| [gate, up].concat()).collect();
        let (x, uses) = (uneven_rows(0, 300, k), [Use::new(w, Output::F32, 300)]);
        let converter = Converter::new(&rig.loader, &uses).unwrap().unwrap();
        rig.loader.load_all().unwrap();
        converter.converted.fill(stream, NAN_BYTE).unwrap();
        let in_bf16 = Buffer::holding(stream, &x).unwrap();
        let (in_fp8, _) = converter.run(stream, 300, in_bf16.address(), w, None).unwrap();
        let mut all = Vec::new();
        for m in [300, 256, 100, 64, 40, 24, 9, 4] {
            let problem = Problem::new(m, w, Output::F32);
            for tile in Tile::candidates(problem) {
                let out = poisoned(rig, (m + 1) * w.n * 4);
                tiled.run(stream, problem, tile, Operands::new(in_fp8, w, out.address())).unwrap();
                let mut got: Vec<f32> = out.read(stream, 0, (m + 1) * w.n).unwrap();
                assert!(got.drain(m * w.n..).all(f32::is_nan), "{tile:?} wrote past its end");
                if all.is_empty() {
                    all = got.clone();
                }
                assert!(got == all[..m * w.n], "{problem:?} {tile:?}");
            }
        }
        let error = relative_error(all, &reference(&x[..9 * k], &values, k));
        assert!(error < 0.04, "{half} x {k} is off by {error}");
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
        let w = &rounded_to_fp8(rig, &uneven_rows(1 << 20, n, k), k);
        let gemm = invariant_gemm(rig, &[Use::new(w, Output::Bf16, 2)]);
        let converted = &gemm.converter.as_ref().unwrap().converted;
        let [(alone, alone_converted), (among_others, converted)] = [1, 2].map(|rows| {
            converted.fill(stream, 0).unwrap();
            (multiply(rig, &gemm, rows, &x, w), converted.read::<u8>(stream, 0, k).unwrap())
        });
        assert!(alone == among_others[..n], "{n} x {k}");
        assert_eq!(alone_converted != converted, fitting.contains(&(n, k)), "{n} x {k}");
    }
}

/// Without FP8 tensor cores, the activations stay in bf16.
#[test]
fn every_layout_agrees_with_transformers_on_portable_kernels() {
    check_each(Fixture::all_fp8(), |fixture| {
        let accuracy = conformance::check_reference(&portable(), fixture);
        println!("{}: {accuracy:.4?}; transformers: {:.4?}", fixture.name, fixture.reference.bf16);
    });
}

#[test]
fn every_layout_is_close_in_fp8() {
    let rounding =
        Cuda(CudaOptions { fp8: Fp8 { weights: true, kv: false }, ..Default::default() });
    let others = ["qwen3-moe", "fp8-block-128-latent"].map(Fixture::tiny);
    check_each(Fixture::all_fp8().chain(others), |fixture| {
        for backend in [&deterministic(), &rounding] {
            let accuracy = conformance::measure_accuracy(backend, fixture);
            println!("{}: {accuracy:.4?}", fixture.name);
            assert!(accuracy.mean_error < MEAN_ERROR_MAX);
            conformance::check_graphs_match_eager(backend, fixture, 8, 32);
        }
    });
}

#[test]
fn each_kind_of_scales_is_invariant() {
    let names = ["fp8-tensor", "fp8-block-128", "fp8-block-128-moe", "compressed-channel-moe"];
    check_each(names.map(Fixture::tiny), |fixture| {
        conformance::check_invariance(&deterministic(), fixture)
    });
}
