//! An encoder's kernels, against float64.

use baton_model::{self as model, Activation, Tensor};
use half::bf16;

use super::{poisoned, relative_error, rig};
use crate::{
    encoder::{Dense, Heads, Pass, RowNorm, Sequences, Term, TwoWayAttention},
    layers::Builder,
    linear::{Gemm, room_for},
    rig::{Rig, noise},
    runtime::Buffer,
    step::Limits,
};

fn builder(rig: &Rig, rows: usize) -> Builder<'_> {
    Builder::new(&rig.loader, &rig.stream, Limits::plain(1, rows, 0, 0), 8)
}

fn floats(values: &[bf16]) -> Vec<f32> {
    values.iter().map(|x| x.to_f32()).collect()
}

fn doubles(values: &[bf16]) -> Vec<f64> {
    values.iter().map(|x| x.to_f64()).collect()
}

fn tensor(values: &[bf16], shape: &[usize]) -> Tensor {
    Tensor::from_f32(&floats(values), shape)
}

/// Reads that many values, and checks that nothing was written after them.
fn read_all(rig: &Rig, out: &Buffer, count: usize) -> Vec<bf16> {
    let mut got: Vec<bf16> = out.read(&rig.stream, 0, out.bytes() / 2).unwrap();
    assert!(got.drain(count..).all(bf16::is_nan), "it wrote past its end");
    got
}

#[track_caller]
fn assert_close(got: &[bf16], want: &[f64], error_max: f64, case: impl std::fmt::Debug) {
    let error = relative_error(floats(got), want);
    assert!(error < error_max, "{case:?} is off by {error}");
}

/// The reference is slow, so it takes one query in this many.
const QUERY_STEP: usize = 7;

/// Of one sequence, with all three biases.
fn attend_exactly(qkv: &[bf16], bias: &[bf16], heads: Heads) -> Vec<f64> {
    let (width, bias) = (heads.width(), doubles(bias));
    let qkv = Vec::from_iter(doubles(qkv).iter().zip(bias.iter().cycle()).map(|(x, y)| x + y));
    let mut out = Vec::new();
    for row in qkv.chunks(3 * width).step_by(QUERY_STEP) {
        for column in (0..width).step_by(heads.dim) {
            let (mut sums, mut total) = (vec![0.0; heads.dim], 0.0);
            for other in qkv.chunks(3 * width) {
                let pairs = row[column..][..heads.dim].iter().zip(&other[width + column..]);
                let weight =
                    (pairs.map(|(q, k)| q * k).sum::<f64>() * f64::from(heads.scale)).exp();
                sums.iter_mut()
                    .zip(&other[2 * width + column..])
                    .for_each(|(x, v)| *x += weight * v);
                total += weight;
            }
            out.extend(sums.into_iter().map(|sum| sum / total));
        }
    }
    out
}

fn check_attention(rig: &Rig, dim: usize) {
    const LENGTHS: [usize; 6] = [1, 63, 1100, 64, 2, 129];
    let (stream, heads) = (&rig.stream, Heads { count: 2, dim, scale: (dim as f32).powf(-0.5) });
    let (width, attention) = (heads.width(), TwoWayAttention::new(&rig.loader, heads).unwrap());
    let (gemm, bias) = (&Gemm::new(&rig.loader, &[]).unwrap(), noise(99, 3 * width, 0.5));
    let bias_on_device = Buffer::holding(stream, &floats(&bias)).unwrap();
    let biases = [0, 8 * width].map(|at| Some(bias_on_device.address().offset(at)));
    let attend = |inputs: &[Vec<bf16>]| {
        let lengths = Vec::from_iter(inputs.iter().map(|input| input.len() / (3 * width)));
        let rows = lengths.iter().sum();
        let mut sequences = Sequences::new(stream.gpu(), rows, lengths.len()).unwrap();
        sequences.send(stream, &lengths).unwrap();
        let qkv = Buffer::holding(stream, &inputs.concat()).unwrap();
        let (pass, out) =
            (Pass { stream, gemm, sequences: &sequences }, poisoned(rig, (rows + 128) * width * 2));
        attention.run(&pass, qkv.address(), biases, out.address()).unwrap();
        read_all(rig, &out, rows * width)
    };
    let inputs = LENGTHS.map(|rows| noise(rows as u64, rows * 3 * width, 1.2));
    // Alone, the longest gets the blocks for long sequences, and among the others it does not.
    let alone = inputs.each_ref().map(|input| attend(std::slice::from_ref(input)));
    for (input, got) in inputs.iter().zip(&alone) {
        let some = Vec::from_iter(got.chunks(width).step_by(QUERY_STEP).flatten().copied());
        assert_close(&some, &attend_exactly(input, &bias, heads), 6e-3, (dim, got.len() / width));
    }
    assert!(attend(&inputs) == alone.concat(), "heads of {dim} depend on their batch");
    let nans = vec![bf16::NAN; 70 * 3 * width];
    let between = attend(&[nans.clone(), inputs[1].clone(), nans]);
    assert!(between[70 * width..][..alone[1].len()] == alone[1], "heads of {dim} read a neighbour");
}

#[test]
fn two_way_attention_is_right_in_any_batch() {
    [8, 32, 64, 72, 128].into_iter().for_each(|dim| check_attention(&rig(false), dim));
}

#[test]
fn two_way_attention_is_right_on_portable_kernels() {
    [8, 32, 64, 72, 128].into_iter().for_each(|dim| check_attention(&rig(true), dim));
}

#[test]
fn row_norms_are_right_at_any_width() {
    const ROWS: usize = 5;
    const EPS: f32 = 0.01;
    let rig = &rig(false);
    let (stream, builder) = (&rig.stream, builder(rig, ROWS));
    for width in [24, 1152, 4616] {
        let [gain, bias, term_bias] = [1, 2, 3].map(|seed| noise(seed, width, 1.0));
        let [x, term] = [4, 5].map(|seed| noise(seed, ROWS * width, 2.0));
        let rms = |row: Vec<f64>| {
            let square = row.iter().map(|x| x * x).sum::<f64>() / width as f64 + f64::from(EPS);
            Vec::from_iter(row.iter().zip(doubles(&gain)).map(|(x, gain)| x / square.sqrt() * gain))
        };
        let plus =
            |a: &[f64], b: &[bf16]| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a + b.to_f64()));
        let layer = |row: &[f64]| {
            let mean = row.iter().sum::<f64>() / width as f64;
            plus(&rms(row.iter().map(|x| x - mean).collect()), &bias)
        };
        let sums = term.chunks(width).zip(x.chunks(width));
        let sums = Vec::from_iter(
            sums.flat_map(|(term, x)| plus(&rms(plus(&doubles(term), &term_bias)), x)),
        );

        let (weight, bias) = (tensor(&gain, &[width]), tensor(&bias, &[width]));
        let post = model::Norm { weight: Some(weight.clone()), offset: 0.0, scale: 1.0, eps: EPS };
        let post = RowNorm::rms(&builder, &post, width).unwrap();
        let norm = RowNorm::layer(&builder, &model::LayerNorm { weight, bias, eps: EPS }).unwrap();
        let [given, values] = [&x, &term].map(|values| Buffer::holding(stream, values).unwrap());
        let term_bias = Buffer::holding(stream, &floats(&term_bias)).unwrap();
        let term =
            Term { values: values.address(), bias: Some(term_bias.address()), norm: Some(&post) };
        let [plain, sum, out] = [(); 3].map(|()| poisoned(rig, 2 * ROWS * width * 2));
        norm.run(stream, ROWS, given.address(), plain.address()).unwrap();
        norm.add_and_run(stream, ROWS, given.address(), term, Some(sum.address()), out.address())
            .unwrap();
        let normed = |rows: &[f64]| Vec::from_iter(rows.chunks(width).flat_map(layer));
        for (got, want) in [(plain, normed(&doubles(&x))), (out, normed(&sums)), (sum, sums)] {
            assert_close(&read_all(rig, &got, ROWS * width), &want, 2.5e-3, width);
        }
    }
}

/// P(N < x) for a standard normal N, by Simpson's rule.
fn normal_below(x: f64) -> f64 {
    const STEPS: usize = 200;
    let (step, density) = (x / STEPS as f64, |x: f64| (-x * x / 2.0).exp());
    let panel = |at: f64| density(at) + 4.0 * density(at + step / 2.0) + density(at + step);
    let area = (0..STEPS).map(|index| panel(index as f64 * step)).sum::<f64>() * step / 6.0;
    0.5 + area / std::f64::consts::TAU.sqrt()
}

/// The matrix is the identity, and of a size that needs padding.
#[test]
fn a_dense_layer_rounds_each_activation_once() {
    const ROWS: usize = 131;
    const WIDTH: usize = 21;
    type Exact = fn(f64) -> f64;
    let activations: [(_, Exact); 4] = [
        (None, |x| x),
        (Some(Activation::Gelu), |x| x * normal_below(x)),
        (Some(Activation::GeluTanh), |x| {
            x / 2.0 * (1.0 + (0.797_884_56 * (x + 0.044715 * x.powi(3))).tanh())
        }),
        (Some(Activation::Silu), |x| x / (1.0 + (-x).exp())),
    ];
    let identity = Vec::from_iter((0..WIDTH * WIDTH).map(|at| f32::from(at % (WIDTH + 1) == 0)));
    let bias = noise(1, WIDTH, 1.0);
    let weight = Tensor::from_f32(&identity, &[WIDTH, WIDTH]);
    let linear = model::Linear { bias: Some(tensor(&bias, &[WIDTH])), ..weight.into() };
    for rig in &[false, true].map(rig) {
        let (stream, mut builder) = (&rig.stream, builder(rig, ROWS));
        let layers = activations
            .map(|(activation, _)| Dense::new(&mut builder, &linear, activation).unwrap());
        let (gemm, sequences) =
            (&builder.finish(true).unwrap().0, &Sequences::new(stream.gpu(), 0, 0).unwrap());
        for (dense, (activation, exact)) in layers.iter().zip(activations) {
            assert_eq!([dense.inputs(), dense.outputs()], [24, 24]);
            let x = noise(2, room_for(ROWS) * 24, 3.0);
            let (given, out) = (Buffer::holding(stream, &x).unwrap(), poisoned(rig, 2 * x.len()));
            dense
                .run(&Pass { stream, gemm, sequences }, ROWS, given.address(), out.address())
                .unwrap();
            let got: Vec<bf16> = out.read(stream, 0, ROWS * 24).unwrap();
            for (at, (got, x)) in doubles(&got).into_iter().zip(doubles(&x)).enumerate() {
                let want = bias.get(at % 24).map_or(0.0, |bias| exact(x + bias.to_f64()));
                assert!(
                    (got - want).abs() <= want.abs() / 256.0 + 2e-6,
                    "{activation:?}: {got} for {want}"
                );
            }
        }
    }
}

/// All rows at once fill six waves of the matmul that activates, and a few hundred are too few for it.
#[test]
fn a_dense_layer_has_the_same_bits_for_any_number_of_rows() {
    const FEW_ROWS: usize = 200;
    let rig = &rig(false);
    let (stream, pairs) = (&rig.stream, rig.stream.gpu().multiprocessors / 2);
    let sequences = &Sequences::new(stream.gpu(), 0, 0).unwrap();
    for (n, k, activation) in [(504, 1024, Activation::Gelu), (496, 1160, Activation::GeluTanh)] {
        let (rows, bias) = (3 * 256 * pairs - 131, Some(tensor(&noise(1, n, 1.0), &[n])));
        let linear = model::Linear { bias, ..tensor(&noise(2, n * k, 0.1), &[n, k]).into() };
        let mut builder = builder(rig, rows);
        let dense = Dense::new(&mut builder, &linear, Some(activation)).unwrap();
        let pass = &Pass { stream, gemm: &builder.finish(true).unwrap().0, sequences };
        let x = noise(3, FEW_ROWS * k, 1.0).repeat(room_for(rows).div_ceil(FEW_ROWS));
        let x = Buffer::holding(stream, &x).unwrap();
        let [few, all] = [FEW_ROWS, rows].map(|rows| {
            let out = poisoned(rig, (rows + 256) * n * 2);
            dense.run(pass, rows, x.address(), out.address()).unwrap();
            out
        });
        let few: Vec<bf16> = few.read(stream, 0, FEW_ROWS * n).unwrap();
        let all = read_all(rig, &all, rows * n);
        assert!(all.chunks(few.len()).all(|run| few.starts_with(run)), "{n} x {k}");
    }
}
