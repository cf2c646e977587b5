//! Matmuls and whole steps on compact copies of the weights, against those on the weights themselves.

use baton_conformance::{self as conformance, Backend, Fixture};
use half::bf16;

use super::{
    bf16_matrix,
    executor::{Cuda, check_each, deterministic},
    poisoned, rig,
};
use crate::{
    CudaOptions,
    linear::{
        Matrix, Operands, Output, Problem, Use,
        compact::{CompactGemm, Copies, CopyLimits, Tile},
        room_for,
        tile::{self, Card},
        tiled::Tiled,
    },
    rig::{Rig, noise},
    runtime::Buffer,
};

fn copied(rig: &Rig, weights: &[bf16], n: usize, k: usize) -> Matrix {
    let w = bf16_matrix(rig, weights, n, k);
    let limits = CopyLimits { bytes_max: usize::MAX, size_min: 1 };
    let copies = Copies::new(&rig.loader, &mut [Use::new(&w, Output::F32, 1)], limits);
    copies.unwrap().unwrap().make(&rig.stream).unwrap();
    w
}

/// Its pieces have every number of exceptions up to twice the most that are listed, in all their places.
/// One row is all zeros, and one has a single huge weight.
fn awkward_weights(n: usize, k: usize) -> Vec<bf16> {
    let mut weights = noise(2, n * k, 0.02);
    let tiny = [0.0, -0.0, 1e-7, -3e-8, 1e-39, -2e-20].map(bf16::from_f32);
    for (piece, strip, column) in
        (0..n / 16 * (k / 128)).map(|i| (i, i / (k / 128), i % (k / 128) * 128))
    {
        for i in 0..piece % 17 {
            let place = (piece * 331 + i * 617) % 2048;
            weights[(16 * strip + place / 128) * k + column + place % 128] = tiny[(piece + i) % 6];
        }
    }
    weights[3 * k..4 * k].fill(bf16::ZERO);
    weights[20 * k + 5] = bf16::from_f32(-3e4);
    weights
}

#[test]
fn every_compact_tile_gives_the_bits_of_the_weights() {
    let rig = &rig(false);
    let (stream, loader, card) = (&rig.stream, &rig.loader, Card::of(rig.stream.gpu()));
    let (mut tiled, mut compact) = (Tiled::default(), CompactGemm::default());
    for (n, k) in [(48, 128), (272, 1152), (4400, 384)] {
        let w = &copied(rig, &awkward_weights(n, k), n, k);
        let copy = w.compact.get().unwrap().buffer.address();
        let outputs = [Output::F32, Output::Bf16, Output::Activated].into_iter().cycle();
        for (m, output) in [1, 2, 4, 8, 16, 24, 32, 40, 64].into_iter().zip(outputs) {
            let x = Buffer::holding(stream, &noise(1, room_for(m) * k, 1.0)).unwrap();
            let (problem, bytes) = (Problem::new(m, w, output), 4 * (m + 1) * n);
            let result = |run: &mut dyn FnMut(Operands)| {
                let out = poisoned(rig, bytes);
                run(Operands::new(x.address(), w, out.address()));
                out.read::<u8>(stream, 0, bytes).unwrap()
            };
            let plain = tile::Tile::best(problem, card);
            tiled.request(loader, plain.variant);
            let want = result(&mut |at| tiled.run(stream, problem, plain, at).unwrap());
            for tile in Tile::candidates(problem) {
                compact.request(loader, tile.variant);
                let got = result(&mut |at| compact.run(stream, problem, tile, (at, copy)).unwrap());
                assert!(got == want, "{problem:?} {tile:?}");
            }
        }
    }
}

#[test]
fn a_matrix_with_many_zeros_is_not_read_from_its_copy() {
    let (rig, n, k) = (&rig(false), 32, 1024);
    let is_faster = |weights: &[bf16]| copied(rig, weights, n, k).compact.get().unwrap().is_faster;
    let mut weights = noise(2, n * k, 0.02);
    assert!(is_faster(&weights));
    weights.iter_mut().step_by(2).for_each(|weight| *weight = bf16::ZERO);
    assert!(!is_faster(&weights));
}

fn with_copies(compact_size_min: Option<usize>) -> Cuda {
    Cuda(CudaOptions { compact_size_min, ..deterministic().0 })
}

fn check_copies(backend: &Cuda, fixture: &Fixture) {
    let config = conformance::Limits::new(4, 64, 64).executor_config();
    assert!(backend.build(&fixture.model, &config).network.copies.is_some());
    conformance::check_shards(&with_copies(None), backend, fixture);
}

#[test]
fn tiny_copies_change_no_bit() {
    let fixtures = ["llama", "qwen3", "phi4-mini"].map(Fixture::tiny);
    check_each(fixtures, |fixture| check_copies(&with_copies(Some(1)), fixture));
}

#[test]
fn tiny_copies_follow_new_weights_and_sleep() {
    let (backend, fixture) = (&with_copies(Some(1)), &Fixture::tiny("llama"));
    conformance::check_new_weights(backend, fixture);
    conformance::check_sleep(backend, fixture);
}

#[test]
fn llama_8b_copies_change_no_bit() {
    check_copies(&deterministic(), &Fixture::shape("llama-8b"));
}
