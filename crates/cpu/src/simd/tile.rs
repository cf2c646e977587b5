//! The register-blocked product of a few rows with two panels of sixteen outputs.

use std::array;

use super::{Element, LANES, Lanes, Simd};

/// Rows in one tile; more would run out of registers for their addresses.
const ROWS_MAX: usize = 8;
/// Far enough ahead to cover the latency of memory, and to cross into the next page.
const PREFETCH_BYTES: usize = 2048;

/// For each of two panels, the sixteen weights of each input in a run of inputs.
pub(crate) type Segment<'a, W> = [&'a [Lanes<W>]; 2];

/// One row's outputs from two panels.
pub(crate) type Sums = [Lanes<f32>; 2];

/// Row `i` starts at `values[i * stride]`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

/// Adds to `sums`.
pub(super) fn product<'a, S: Simd, W: Element>(
    simd: S,
    x: Rows,
    segments: impl Iterator<Item = Segment<'a, W>> + Clone,
    sums: &mut [Sums],
) {
    // Tiles of even height, since a last one of a row or two would wait on its own additions.
    let tiles = sums.len().div_ceil(ROWS_MAX.min(S::SUMS_MAX));
    let height = sums.len().div_ceil(tiles);
    for (index, sums) in sums.chunks_mut(height).enumerate() {
        let x = Rows { values: &x.values[index * height * x.stride..], ..x };
        let segments = segments.clone();
        match sums.len() {
            1 => tile::<S, W, 1>(simd, x, segments, sums),
            2 => tile::<S, W, 2>(simd, x, segments, sums),
            3 => tile::<S, W, 3>(simd, x, segments, sums),
            4 => tile::<S, W, 4>(simd, x, segments, sums),
            5 => tile::<S, W, 5>(simd, x, segments, sums),
            6 => tile::<S, W, 6>(simd, x, segments, sums),
            7 => tile::<S, W, 7>(simd, x, segments, sums),
            _ => tile::<S, W, ROWS_MAX>(simd, x, segments, sums),
        }
    }
}

/// Takes both panels at once if their sums fit in registers, and else one after the other.
fn tile<'a, S: Simd, W: Element, const ROWS: usize>(
    simd: S,
    x: Rows,
    segments: impl Iterator<Item = Segment<'a, W>> + Clone,
    sums: &mut [Sums],
) {
    if const { ROWS > S::SUMS_MAX } {
        unreachable!("no tile is taller than the registers allow");
    } else if const { 2 * ROWS <= S::SUMS_MAX } {
        accumulate::<S, W, ROWS, 2>(simd, x, segments, 0, sums);
    } else {
        for panel in 0..2 {
            accumulate::<S, W, ROWS, 1>(simd, x, segments.clone(), panel, sums);
        }
    }
}

// Indices into arrays of a constant length are what lets the compiler keep them in registers.
#[allow(clippy::needless_range_loop)]
fn accumulate<'a, S: Simd, W: Element, const ROWS: usize, const PANELS: usize>(
    simd: S,
    x: Rows,
    segments: impl Iterator<Item = Segment<'a, W>>,
    first_panel: usize,
    sums: &mut [Sums],
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let zero = simd.load_f32(&[0.0; LANES]);
            let mut totals = [[zero; PANELS]; ROWS];
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    totals[row][panel] = simd.load_f32(&sums[row][first_panel + panel]);
                }
            }
            let mut done = 0;
            for segment in segments {
                let depth = segment[0].len();
                let panels: [_; PANELS] = array::from_fn(|i| &segment[first_panel + i][..depth]);
                let rows: [_; ROWS] = array::from_fn(|i| &x.values[i * x.stride + done..][..depth]);
                for input in 0..depth {
                    let mut weights = [zero; PANELS];
                    for panel in 0..PANELS {
                        // SAFETY: every panel was cut to `depth` above.
                        let stored = unsafe { panels[panel].get_unchecked(input) };
                        simd.prefetch(stored.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                        weights[panel] = W::widen(simd, stored);
                    }
                    for row in 0..ROWS {
                        // SAFETY: every row was cut to `depth` above.
                        let value = simd.splat(unsafe { *rows[row].get_unchecked(input) });
                        for panel in 0..PANELS {
                            let total = &mut totals[row][panel];
                            *total = simd.mul_add(value, weights[panel], *total);
                        }
                    }
                }
                done += depth;
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    sums[row][first_panel + panel] = simd.lanes(totals[row][panel]);
                }
            }
        },
    );
}
