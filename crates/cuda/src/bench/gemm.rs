use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    linear::{Format, Matrix, Operand, Operands, Output, Problem, cublas::Cublas, tile::Tile},
    rig::Rig,
    runtime::Buffer,
};

type Shape = (&'static str, usize, usize, Output);
/// Those of Llama 3 8B.
const IN_BF16: [Shape; 5] = [
    ("qkv", 6144, 4096, Output::Bf16),
    ("o", 4096, 4096, Output::Bf16),
    ("gate_up", 28672, 4096, Output::Activated),
    ("down", 4096, 14336, Output::Bf16),
    ("head", 128_256, 4096, Output::F32),
];
/// Those of a recurrent layer of Qwen3.5-27B.
const IN_FP8_BLOCKS: [Shape; 4] = [
    ("qkvz", 16384, 5120, Output::Bf16),
    ("o", 5120, 6144, Output::Bf16),
    ("gate_up", 34816, 5120, Output::Activated),
    ("down", 5120, 17408, Output::Bf16),
];
const ROWS: [usize; 10] = [1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192];
/// Weights rotate through this much, so that none is found in L2.
const WEIGHT_BYTES: usize = 1 << 30;
const TILES_TRIED: usize = 8;

/// Times cuBLASLt, free and in order, and the tiles that are estimated to be best, in that order.
/// cuBLASLt's times leave out the activation. With `in_fp8_blocks` there are only the tiles.
pub fn gemm(in_fp8_blocks: bool) -> Result<(), CudaError> {
    let (operand, shapes, value_bytes) = match in_fp8_blocks {
        true => (Operand::Fp8Blocks, &IN_FP8_BLOCKS[..], 1),
        false => (Operand::Bf16, &IN_BF16[..], 2),
    };
    let rig = Rig::new(CudaOptions::default())?;
    let (stream, gpu) = (&rig.stream, rig.stream.gpu());
    let (tiled, cublas) = (rig.tiles_of_every_width(operand)?, Cublas::new(gpu)?);
    let (weights, x) = (noisy(stream, WEIGHT_BYTES, 0.02)?, noisy(stream, 8192 * 14336 * 2, 1.0)?);
    let out = Buffer::new(gpu, 8192 * 28672 * 2)?;
    let (x, out) = (x.address(), out.address());

    println!(
        "matmul    rows  floor us  {}tiles",
        if in_fp8_blocks { "" } else { "cuBLASLt  in order  " }
    );
    for &(name, n, k, output) in shapes {
        let like = Matrix::empty(gpu, [0, n, k], Format::Plain(operand))?;
        // The scales are the bytes of other weights, which changes no time.
        let (bytes, scales) = (value_bytes * n * k, weights.address());
        let w = |call: usize| weights.address().offset(call % (WEIGHT_BYTES / bytes) * bytes);
        let at = |call| Operands { w: w(call), scales, ..Operands::new(x, &like, out) };
        for m in ROWS.into_iter().filter(|&m| output != Output::F32 || m <= 256) {
            let (problem, floor) =
                (Problem::new(m, &like, output), floor_us(gpu, bytes, m * bytes));
            print!("{name:8} {m:5} {floor:9.1}");
            for in_order in [false, true].into_iter().filter(|_| !in_fp8_blocks) {
                let algorithm = &cublas.algorithms(problem, in_order)?[0];
                print!(
                    " {:9.1}",
                    time_us(stream, floor, |call| cublas.run(stream, algorithm, at(call)))?
                );
            }
            let mut tiles: Vec<_> = Tile::candidates(problem).collect();
            let cycles = |tile: &Tile| tile.cycles(problem, gpu.multiprocessors);
            tiles.sort_by(|a, b| cycles(a).total_cmp(&cycles(b)));
            for tile in tiles.into_iter().take(TILES_TRIED) {
                let time =
                    time_us(stream, floor, |call| tiled.run(stream, problem, tile, at(call)))?;
                print!("  {}x{} {:?} {time:.1}", tile.m, tile.n, tile.pairing);
            }
            println!();
        }
    }
    Ok(())
}
