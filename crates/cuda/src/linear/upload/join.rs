//! How the rows of several tensors make one matrix.

use std::ops::Range;

/// Gate and up rows alternate in runs of this many, so that one thread's sums hold both.
const INTERLEAVE_ROWS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Join {
    Stacked,
    Interleaved,
}

impl Join {
    /// Where row `row` of a part goes, among parts with these lengths.
    pub fn place(self, lengths: &[usize], part: usize, row: usize) -> usize {
        match self {
            Self::Stacked => lengths[..part].iter().sum::<usize>() + row,
            Self::Interleaved => {
                let (run, within) = (row / INTERLEAVE_ROWS, row % INTERLEAVE_ROWS);
                (run * lengths.len() + part) * INTERLEAVE_ROWS + within
            }
        }
    }

    /// The rows of `part` that are among the joined `rows`, which start and end at whole runs.
    pub fn share(self, lengths: &[usize], part: usize, rows: &Range<usize>) -> Range<usize> {
        let within = |row: usize| match self {
            Self::Stacked => row.saturating_sub(self.place(lengths, part, 0)),
            Self::Interleaved => row / lengths.len(),
        };
        within(rows.start).min(lengths[part])..within(rows.end).min(lengths[part])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_go_to_their_places() {
        let stacked = |part, row| Join::Stacked.place(&[4, 2, 2], part, row);
        assert_eq!([stacked(0, 3), stacked(1, 0), stacked(2, 1)], [3, 4, 7]);
        let interleaved = |part, row| Join::Interleaved.place(&[16, 16], part, row);
        assert_eq!(
            [interleaved(0, 7), interleaved(1, 0), interleaved(0, 9), interleaved(1, 15)],
            [7, 8, 17, 31]
        );
    }

    #[test]
    fn each_part_has_its_share_of_some_rows() {
        let stacked = |rows| [0, 1, 2].map(|part| Join::Stacked.share(&[4, 2, 2], part, &rows));
        assert_eq!(stacked(3..7), [3..4, 0..2, 0..1]);
        assert_eq!(stacked(6..64), [4..4, 2..2, 0..2]); // with padding
        assert_eq!(Join::Interleaved.share(&[40, 40], 1, &(64..128)), 32..40);
    }
}
