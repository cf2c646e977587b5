//! Checkpoints that are stored in FP8, kept so or widened.

use baton_conformance::{self as conformance, Fixture};
use baton_core::Placement;
use baton_model::{Mlp as StoredMlp, Tensor};

use super::{executor::Cuda, rig};
use crate::{
    CudaOptions, Fp8,
    quantize::WeightQuantizer,
    upload::Join,
    weights::{DeviceWeights, Matrix, Mlp},
};

const BY_ROW: [&str; 2] = ["fp8-tensor", "compressed-channel"];
/// In log-probability. The same rounding in PyTorch costs these sensitive models 0.15 to 0.24.
const MEAN_ERROR_MAX: f64 = 0.35;

#[test]
fn rows_reach_the_gpu_with_their_own_bytes_and_scales() {
    let rig = &rig(false);
    let (stream, quantizer) = (&rig.stream, WeightQuantizer::new(rig.loader()).unwrap());
    let check = |matrix: &Matrix, parts: &[&Tensor], join: Join| {
        let lengths: Vec<_> = parts.iter().map(|part| part.shape()[0]).collect();
        let values: Vec<u8> = matrix.buffer.read(stream, 0, matrix.n * matrix.k).unwrap();
        let scales: Vec<f32> = matrix.buffer.read(stream, matrix.scales_at(0), matrix.n).unwrap();
        for (row, (values, scale)) in values.chunks(matrix.k).zip(scales).enumerate() {
            let (part, row) = join.locate(&lengths, row).unwrap();
            assert_eq!(values, parts[part].rows(row..row + 1).bytes());
            assert_eq!(Some(scale), parts[part].row_scale(row));
        }
    };
    for Fixture { model, .. } in BY_ROW.map(Fixture::tiny) {
        let (spec, weights) = (&model.spec, &model.weights);
        let on_gpu =
            DeviceWeights::upload(stream, spec, weights, Placement::default(), Some(&quantizer));
        for (got, want) in on_gpu.unwrap().layers.iter().zip(&weights.layers) {
            let (Mlp::Dense { gate_up, down }, StoredMlp::Dense(mlp)) = (&got.mlp, &want.mlp)
            else {
                panic!("the model is dense");
            };
            check(
                &got.qkv.matrix,
                &[&want.q.weight, &want.k.weight, &want.v.weight],
                Join::Stacked,
            );
            check(&got.o.matrix, &[&want.o.weight], Join::Stacked);
            check(&gate_up.matrix, &[&mlp.gate.weight, &mlp.up.weight], Join::Interleaved);
            check(&down.matrix, &[&mlp.down.weight], Join::Stacked);
        }
    }
}

#[test]
fn only_scaled_rows_on_hopper_stay_in_fp8_unasked() {
    for Fixture { name, model, .. } in Fixture::all_fp8().chain([Fixture::tiny("llama")]) {
        for portable_kernels in [false, true] {
            let options = CudaOptions { portable_kernels, ..CudaOptions::default() };
            let want = BY_ROW.contains(&name.as_str()) && !portable_kernels;
            assert_eq!(options.suited_to(&model).unwrap().fp8.weights, want, "{name}");
        }
    }
}

#[test]
fn every_layout_agrees_with_transformers_when_widened() {
    for fixture in Fixture::all_fp8() {
        let accuracy = conformance::check_reference(&Cuda(CudaOptions::default()), &fixture);
        println!("{}: {accuracy:.4?}; transformers: {:.4?}", fixture.name, fixture.reference.bf16);
    }
}

#[test]
fn every_dense_layout_is_close_in_fp8_at_any_batch_size() {
    let backend = Cuda(CudaOptions { fp8: Fp8 { weights: true, kv: false }, ..Default::default() });
    for fixture in Fixture::all_fp8().filter(|fixture| fixture.model.spec.experts.is_none()) {
        let accuracy = conformance::measure_accuracy(&backend, &fixture);
        println!("{}: {accuracy:.4?}", fixture.name);
        assert!(accuracy.mean_error < MEAN_ERROR_MAX);
        conformance::check_graphs_match_eager(&backend, &fixture, 8, 32);
    }
}
