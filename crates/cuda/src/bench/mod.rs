//! Times kernels and whole steps, and prints each beside its floor.

mod attention;
mod encoder;
mod gemm;
mod images;
mod latent;
mod packed;
mod steps;

use std::time::Instant;

pub use attention::attention;
pub use encoder::{encoder, encoder_kernels};
pub use gemm::gemm;
pub use images::images;
pub use latent::latent;
pub use packed::packed;
pub use steps::steps;

use crate::{
    error::Result,
    linear::tile::Card,
    rig::noise,
    runtime::{Buffer, Gpu, Pinned, Stream},
};

/// Measured rates. An H100 SXM and an H200 differ only in their memory.
const H100_BYTES_PER_US: f64 = 3.14e6;
const H200_BYTES_PER_US: f64 = 4.3e6;
const OPERATIONS_PER_US: f64 = 798e6;

fn floor_us(gpu: &Gpu, bytes: usize, operations: usize) -> f64 {
    let bytes_per_us =
        if Card::of(gpu).has_fast_memory { H200_BYTES_PER_US } else { H100_BYTES_PER_US };
    (bytes as f64 / bytes_per_us).max(operations as f64 / OPERATIONS_PER_US)
}

/// Zeros would flatter a kernel, since they take less power.
fn fill_with_noise(stream: &Stream, buffer: &Buffer, bytes: usize, scale: f32) -> Result<()> {
    const PIECE_BYTES: usize = 4 << 20;
    let mut piece = Pinned::new(stream.gpu(), PIECE_BYTES / 4)?;
    bytemuck::cast_slice_mut(piece.words_mut()).copy_from_slice(&noise(0, PIECE_BYTES / 2, scale));
    for offset in (0..bytes).step_by(PIECE_BYTES) {
        piece.send(stream, 0..PIECE_BYTES.min(bytes - offset), buffer, offset)?;
    }
    stream.wait()
}

fn noisy(stream: &Stream, bytes: usize, scale: f32) -> Result<Buffer> {
    let buffer = Buffer::new(stream.gpu(), bytes)?;
    fill_with_noise(stream, &buffer, bytes, scale)?;
    Ok(buffer)
}

/// The median time of `launch(i)` in a graph of enough calls to take a few milliseconds.
fn time_us(stream: &Stream, floor_us: f64, launch: impl Fn(usize) -> Result<()>) -> Result<f64> {
    let calls = ((2000.0 / floor_us) as usize).clamp(3, 64);
    let graph = stream.capture(|| (0..calls).try_for_each(&launch))?;
    let mut times = [0.0; 3];
    graph.replay(stream)?;
    for time in &mut times {
        stream.wait()?;
        let began = Instant::now();
        graph.replay(stream)?;
        stream.wait()?;
        *time = began.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}
