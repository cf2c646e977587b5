//! Rotary embeddings. Frequencies and angles round to float32 where `transformers` does, since a
//! last-place error in a frequency grows with the position.

mod config;
mod scaling;

use std::ops::Range;

pub(crate) use self::config::{LayerType, RopeConfig};

/// Rotary embedding with any scaling applied. Dimension `i` of a head turns with dimension
/// `i + inv_freq.len()`, and those from `2 * inv_freq.len()` on pass unchanged.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position for each pair. It is zero for a pair that does not turn.
    pub inv_freq: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub magnitude: f32,
}

impl Rope {
    /// `[positions, 2 * pairs]`: for each position the cosine of every pair, then the sine of every
    /// pair, with the magnitude applied. A position's row does not depend on the range asked for.
    pub fn table(&self, positions: Range<usize>) -> Vec<f32> {
        let pairs = self.inv_freq.len();
        let mut table = vec![0.0; positions.len() * 2 * pairs];
        for (position, row) in positions.zip(table.chunks_exact_mut(2 * pairs)) {
            self.fill_row(row, |_| position);
        }
        table
    }

    /// One row of such a table, in which each pair may have a position of its own.
    pub fn fill_row(&self, row: &mut [f32], position_of: impl Fn(usize) -> usize) {
        let pairs = self.inv_freq.len();
        for (pair, frequency) in self.inv_freq.iter().enumerate() {
            let (sin, cos) = f64::from(position_of(pair) as f32 * frequency).sin_cos();
            row[pair] = cos as f32 * self.magnitude;
            row[pairs + pair] = sin as f32 * self.magnitude;
        }
    }
}
