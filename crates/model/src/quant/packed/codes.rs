//! Turns each publisher's layout of codes into rows.

use std::array;

use crate::checkpoint::Bytes;

/// Which four bits of an AWQ word belong to each of its eight outputs.
pub(super) const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// A transpose moves this many words of each row at a time, which fill a cache line.
const TILE_WORDS: usize = 16;

type Word = [u8; 4];
/// A row's index in the stored matrix, and where to write it.
type Row<'a> = (usize, &'a mut [u8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CodeLayout {
    /// Row-major, with the first input in the lowest bits.
    Rows,
    /// The same, and already in the matrix's column order.
    Ordered,
    /// Row-major bytes in two's complement.
    SignedRows,
    /// `[words, outputs]`. A 32-bit word holds consecutive inputs of one output.
    Gptq,
    /// `[inputs, words]`. A 32-bit word holds one input of eight outputs.
    Awq,
}

#[derive(Debug)]
pub(crate) struct Codes {
    pub bytes: Bytes,
    pub layout: CodeLayout,
    /// `[outputs, inputs]`.
    pub shape: [usize; 2],
    pub bits: u32,
}

impl Codes {
    pub fn row_bytes(&self) -> usize {
        self.shape[1] * self.bits as usize / 8
    }

    /// Writes unsigned codes. With an order, column `j` gets the code of the input `order[j]`.
    pub fn write(&self, rows: &mut [Row], order: Option<&[u32]>) {
        match self.layout {
            CodeLayout::Rows | CodeLayout::Ordered | CodeLayout::SignedRows => self.copy(rows),
            CodeLayout::Gptq => self.transpose_words(rows),
            CodeLayout::Awq => self.transpose_nibbles(rows),
        }
        if let Some(order) = order.filter(|_| self.layout != CodeLayout::Ordered) {
            self.reorder(rows, order);
        }
    }

    fn copy(&self, rows: &mut [Row]) {
        for (row, out) in rows {
            out.copy_from_slice(&self.bytes[*row * out.len()..][..out.len()]);
            if self.layout == CodeLayout::SignedRows {
                out.iter_mut().for_each(|code| *code ^= 0x80);
            }
        }
    }

    fn transpose_words(&self, rows: &mut [Row]) {
        let outputs = self.shape[0];
        let words: &[Word] = self.bytes.as_chunks().0;
        for (index, tile) in words.chunks(TILE_WORDS * outputs).enumerate() {
            for (row, out) in &mut *rows {
                let out = &mut out.as_chunks_mut().0[index * TILE_WORDS..];
                for (out, word) in out.iter_mut().zip(tile[*row..].iter().step_by(outputs)) {
                    *out = *word;
                }
            }
        }
    }

    fn transpose_nibbles(&self, rows: &mut [Row]) {
        let across = self.shape[0].div_ceil(8);
        let words: &[Word] = self.bytes.as_chunks().0;
        let mut octets: Vec<_> = rows.chunk_by_mut(|a, b| a.0 / 8 == b.0 / 8).collect();
        for (index, tile) in words.chunks(TILE_WORDS * 8 * across).enumerate() {
            for rows in &mut octets {
                let column = rows[0].0 / 8;
                for (word, lines) in (index * TILE_WORDS..).zip(tile.chunks_exact(8 * across)) {
                    let square = array::from_fn(|i| u32::from_le_bytes(lines[i * across + column]));
                    let fields = transposed(square);
                    for (row, out) in &mut **rows {
                        out.as_chunks_mut().0[word] = fields[AWQ_FIELDS[*row % 8]].to_le_bytes();
                    }
                }
            }
        }
    }

    fn reorder(&self, rows: &mut [Row], order: &[u32]) {
        let mut codes = vec![0; order.len()];
        for (_, out) in rows {
            if self.bits == 8 {
                codes.copy_from_slice(out);
                out.iter_mut().zip(order).for_each(|(out, &input)| *out = codes[input as usize]);
                continue;
            }
            for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(&**out) {
                *pair = [byte & 0xf, byte >> 4];
            }
            for (out, &[low, high]) in out.iter_mut().zip(order.as_chunks().0) {
                *out = codes[low as usize] | codes[high as usize] << 4;
            }
        }
    }
}

/// One code of a row that [`Codes::write`] wrote.
pub(super) fn at(row: &[u8], bits: u32, column: usize) -> u8 {
    if bits == 8 { row[column] } else { row[column / 2] >> (column % 2 * 4) & 0xf }
}

/// Transposes a square of 8 x 8 nibbles, by swapping the corners of ever smaller squares.
fn transposed(mut square: [u32; 8]) -> [u32; 8] {
    for (size, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for upper in 0..8 {
            if upper & size == 0 {
                let differences = (square[upper] >> (4 * size) ^ square[upper | size]) & mask;
                square[upper] ^= differences << (4 * size);
                square[upper | size] ^= differences;
            }
        }
    }
    square
}
