//! The zero points of a packed matrix, in the layout that they are stored in.

use super::codes::AWQ_FIELDS;
use crate::checkpoint::Bytes;

/// `strides` say how many elements apart those of consecutive rows are, and those of consecutive
/// groups.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ZeroPointLayout {
    /// An element is a byte.
    Bytes { strides: [usize; 2] },
    /// An element is a 32-bit word that holds a run of rows, the first in the lowest bits.
    Words { strides: [usize; 2] },
    /// The same, with the rows of a word in AWQ's order.
    AwqWords { strides: [usize; 2] },
}

#[derive(Clone, Debug)]
pub(crate) struct ZeroPoints {
    pub bytes: Bytes,
    pub layout: ZeroPointLayout,
    pub bits: u32,
    /// Is added to each stored value, modulo `2^bits`.
    pub offset: u8,
}

impl ZeroPoints {
    /// Whether each is `2^(bits - 1)`.
    pub fn are_symmetric(&self, [rows, groups]: [usize; 2]) -> bool {
        let middle = 1u8 << (self.bits - 1);
        let field = middle.wrapping_sub(self.offset);
        let byte = if self.bits == 4 { field * 0x11 } else { field };
        let is_packed = !matches!(self.layout, ZeroPointLayout::Bytes { .. });
        if is_packed && self.bytes.iter().fold(true, |all, &x| all & (x == byte)) {
            return true;
        }
        // The last word of a group may be padded with anything.
        let mut zero_points = vec![0; groups];
        (0..rows).all(|row| {
            self.write_row(row, &mut zero_points);
            zero_points.iter().all(|&x| x == middle)
        })
    }

    pub(super) fn write_row(&self, row: usize, out: &mut [u8]) {
        let (bits, mask) = (self.bits as usize, u8::MAX >> (8 - self.bits));
        let in_word = |[down, across]: [usize; 2], field: usize| {
            (row / (32 / bits) * down * 32 + field * bits, 4 * across)
        };
        let (first_bit, stride) = match self.layout {
            ZeroPointLayout::Bytes { strides: [down, across] } => (row * down * 8, across),
            ZeroPointLayout::Words { strides } => in_word(strides, row % (32 / bits)),
            ZeroPointLayout::AwqWords { strides } => in_word(strides, AWQ_FIELDS[row % 8]),
        };
        let bytes = &self.bytes[first_bit / 8..];
        for (group, out) in out.iter_mut().enumerate() {
            *out = (bytes[group * stride] >> (first_bit % 8)).wrapping_add(self.offset) & mask;
        }
    }
}
