use baton_model::PackedFormat;

use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    linear::{
        Format, Fp8Use, Join, Matrix, Operands, Output, Problem,
        packed::{Packed, Tile},
    },
    rig::{Rig, packed_noise},
    runtime::Buffer,
};

const INT4: PackedFormat = PackedFormat::Int { bits: 4, group: 128, symmetric: true };
const DENSE_ROWS: &[usize] = &[1, 16, 32, 64, 128, 256, 512, 1024, 8192];
/// A name, the weights' format, rows and columns, the output, and the rows of x.
type Shape = (&'static str, PackedFormat, [usize; 2], Output, &'static [usize]);
/// Those of Qwen3-32B, and gpt-oss's experts side by side: a token's four, and all 32.
const SHAPES: [Shape; 9] = [
    ("qkv", INT4, [10_240, 5120], Output::Bf16, DENSE_ROWS),
    ("o", INT4, [5120, 8192], Output::Bf16, DENSE_ROWS),
    ("gate_up", INT4, [51_200, 5120], Output::Activated, DENSE_ROWS),
    ("down", INT4, [5120, 25_600], Output::Bf16, DENSE_ROWS),
    ("4 gate_up", PackedFormat::Mxfp4, [4 * 5760, 2880], Output::Activated, &[1, 8192]),
    ("4 down", PackedFormat::Mxfp4, [4 * 2880, 2880], Output::Bf16, &[1, 8192]),
    ("32 gate_up", PackedFormat::Mxfp4, [32 * 5760, 2880], Output::Activated, &[8, 16, 32, 64]),
    ("32 down", PackedFormat::Mxfp4, [32 * 2880, 2880], Output::Bf16, &[8, 64, 128]),
    (
        "awq down",
        PackedFormat::Int { bits: 4, group: 128, symmetric: false },
        [5120, 25_600],
        Output::Bf16,
        &[1],
    ),
];
/// Weights rotate through this much, so that none is found in L2.
const WEIGHT_BYTES: usize = 400 << 20;
const TILES_TRIED: usize = 7;

/// Times the tiles that are estimated to be best for packed weights, in that order.
pub fn packed() -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    let (Rig { stream, loader }, gpu) = (&rig, rig.stream.gpu());
    let (x, out) = (noisy(stream, 8192 * 25_600 * 2, 1.0)?, Buffer::new(gpu, 8192 * 51_200 * 2)?);
    let mut kernels = Packed::default();

    println!("matmul      rows  floor us  tiles");
    for (name, format, [n, k], output, sizes) in SHAPES {
        // The rows repeat, which changes no time.
        let part = packed_noise(0, format, [256, k], None);
        let first = rig.upload(&[vec![part; n / 256]], Join::Stacked, Fp8Use::None)?;
        let (bytes, Format::Packed(packing)) = (first.buffer.bytes(), first.format) else {
            unreachable!("the shapes suit the kernels")
        };
        let copy = |_| {
            let copy = Matrix::empty(gpu, [1, n, k], first.format)?;
            copy.buffer.copy_from(stream, &first.buffer, bytes).map(|()| copy)
        };
        let copies = (0..WEIGHT_BYTES.div_ceil(bytes)).map(copy).collect::<Result<Vec<_>, _>>()?;
        let mut tiles: Vec<_> = Tile::all(loader.kernel_set).collect();
        tiles.iter().try_for_each(|&tile| kernels.request(loader, packing, k, tile))?;
        loader.load_all()?;
        for &m in sizes {
            let (problem, floor) =
                (Problem::new(m, &first, output), floor_us(gpu, bytes, 2 * m * n * k));
            print!("{name:10} {m:5} {floor:9.1}");
            let cycles = |tile: &Tile| tile.cycles(packing, problem, gpu.multiprocessors);
            tiles.sort_by(|a, b| cycles(a).total_cmp(&cycles(b)));
            for &tile in &tiles[..TILES_TRIED] {
                let time = time_us(stream, floor, |call| {
                    let at =
                        Operands::new(x.address(), &copies[call % copies.len()], out.address());
                    kernels.run(stream, problem, tile, at)
                })?;
                print!("  {}x{} {time:.1}", tile.m, tile.panels);
            }
            println!();
        }
    }
    Ok(())
}
