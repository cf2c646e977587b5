//! Checkpoints that are stored in FP8, kept so or widened.

use baton_conformance::{self as conformance, Fixture};
use baton_model::Weight;

use super::{executor::Cuda, rig};
use crate::{
    CudaOptions, Fp8,
    linear::{Join, Uploads},
};

const BY_ROW: [&str; 2] = ["fp8-tensor", "compressed-channel"];
/// In log-probability. The same rounding in PyTorch costs these sensitive models 0.15 to 0.24.
const MEAN_ERROR_MAX: f64 = 0.35;

#[test]
fn rows_reach_the_gpu_with_their_own_bytes_and_scales() {
    let rig = &rig(false);
    let stream = &rig.stream;
    for Fixture { model, .. } in BY_ROW.map(Fixture::tiny) {
        let linears: Vec<_> = model.decoder.linears().collect();
        // Those of the first layer: Q, K and V; O; gate and up; down.
        for (parts, join) in [
            (&linears[..3], Join::Stacked),
            (&linears[3..4], Join::Stacked),
            (&linears[4..6], Join::Interleaved),
            (&linears[6..7], Join::Stacked),
        ] {
            let mut uploads = Uploads::default();
            let matrix = uploads.linear(stream, parts, join, true).unwrap().matrix;
            uploads.fill(&rig.loader).unwrap();
            let lengths: Vec<_> = parts.iter().map(|part| part.outputs()).collect();
            let values: Vec<u8> = matrix.buffer.read(stream, 0, matrix.n * matrix.k).unwrap();
            let scales: Vec<f32> =
                matrix.buffer.read(stream, matrix.scales_at(0), matrix.n).unwrap();
            for (row, (values, scale)) in values.chunks(matrix.k).zip(scales).enumerate() {
                let (part, row) = join.locate(&lengths, row).unwrap();
                let Weight::Fp8(stored) = &parts[part].weight else { panic!("the weight is FP8") };
                assert_eq!(values, stored.rows(row..row + 1).bytes());
                assert_eq!(Some(scale), stored.row_scale(row));
            }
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
    for fixture in
        Fixture::all_fp8().filter(|fixture| fixture.model.decoder.moes().next().is_none())
    {
        let accuracy = conformance::measure_accuracy(&backend, &fixture);
        println!("{}: {accuracy:.4?}", fixture.name);
        assert!(accuracy.mean_error < MEAN_ERROR_MAX);
        conformance::check_graphs_match_eager(&backend, &fixture, 8, 32);
    }
}
