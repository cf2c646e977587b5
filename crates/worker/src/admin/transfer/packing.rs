//! Which bytes of which tensors each of a trainer's broadcasts has. Both sides work it out from the sizes.

use std::mem;
use std::ops::Range;

pub const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// A broadcast for each tensor.
    None,
    /// Tensors are aligned in a buffer of this size, at least [`ALIGNMENT`], and cut at its end.
    Cut(usize),
    /// As in vLLM 0.26: they lie end to end, up to the one that goes beyond this size.
    Whole(usize),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Broadcast {
    pub bytes: usize,
    pub pieces: Vec<Piece>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub tensor: usize,
    pub of_tensor: Range<usize>,
    /// Where it starts in the broadcast.
    pub at: usize,
}

impl Packing {
    /// Calls `each` in the order of the broadcasts. None is empty.
    pub fn for_each<E>(
        self,
        sizes: &[usize],
        mut each: impl FnMut(Broadcast) -> Result<(), E>,
    ) -> Result<(), E> {
        let (alignment, capacity, full) = match self {
            Self::None => (1, usize::MAX, 1),
            Self::Cut(size) => (ALIGNMENT, size - size % ALIGNMENT, size - size % ALIGNMENT),
            Self::Whole(size) => (1, usize::MAX, size.saturating_add(1)),
        };
        let mut open = Broadcast::default();
        for (tensor, &size) in sizes.iter().enumerate() {
            let mut done = 0;
            while done < size {
                let at = open.bytes.next_multiple_of(alignment);
                let taken = (size - done).min(capacity - at);
                open.pieces.push(Piece { tensor, of_tensor: done..done + taken, at });
                (open.bytes, done) = (at + taken, done + taken);
                if open.bytes.next_multiple_of(alignment) >= full {
                    each(mem::take(&mut open))?;
                }
            }
        }
        if open.bytes > 0 { each(open) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each broadcast is its bytes, and then `tensor[range]@start` for each piece.
    #[track_caller]
    fn check(packing: Packing, sizes: &[usize], want: &[&str]) {
        let mut got = Vec::new();
        let note = |Broadcast { bytes, pieces }| {
            let piece = |it: Piece| format!(" {}[{:?}]@{}", it.tensor, it.of_tensor, it.at);
            got.push(format!("{bytes}:{}", String::from_iter(pieces.into_iter().map(piece))));
            Ok::<_, ()>(())
        };
        packing.for_each(sizes, note).unwrap();
        assert_eq!(got, want);
    }

    #[test]
    fn tensors_are_found_in_their_broadcasts() {
        check(Packing::None, &[4, 0, 2], &["4: 0[0..4]@0", "2: 2[0..2]@0"]);
        check(Packing::Cut(64), &[2, 0, 6], &["22: 0[0..2]@0 2[0..6]@16"]);
        // The capacity is 32.
        let cut = ["32: 0[0..4]@0 1[0..16]@16", "32: 1[16..48]@0", "2: 1[48..50]@0"];
        check(Packing::Cut(47), &[4, 50], &cut);
        // Its padding fills the buffer, and is not sent.
        check(Packing::Cut(32), &[18, 2], &["18: 0[0..18]@0", "2: 1[0..2]@0"]);
        check(Packing::Cut(32), &[32, 0], &["32: 0[0..32]@0"]);
        let whole = ["30: 0[0..6]@0 1[0..4]@6 2[0..20]@10", "2: 3[0..2]@0"];
        check(Packing::Whole(10), &[6, 4, 20, 2], &whole);
    }
}
