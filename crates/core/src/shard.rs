//! A shard's place among those that run one model together.

use std::ops::Range;

/// The GPUs of one node.
pub const SHARDS_MAX: usize = 8;

/// Fixed when an executor is built, since it decides which weights are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Below `count`.
    pub index: usize,
    pub count: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Shard {
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    pub fn is_whole(self) -> bool {
        self.count == 1
    }

    /// Those of `units` that it holds. All shards hold equally many, so neighbours overlap if the
    /// number does not divide, and hold copies if there are fewer units than shards.
    pub fn part(self, units: usize) -> Range<usize> {
        let start = self.owned(units).start;
        start..start + units.div_ceil(self.count)
    }

    /// The start of its part, for which the others rely on it. Each unit has one owner.
    pub fn owned(self, units: usize) -> Range<usize> {
        self.index * units / self.count..(self.index + 1) * units / self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_has_one_owner_that_holds_it() {
        for (count, units) in (1..=SHARDS_MAX).flat_map(|count| (1..40).map(move |x| (count, x))) {
            assert!(Shard::all(count).flat_map(|shard| shard.owned(units)).eq(0..units));
            for shard in Shard::all(count) {
                let (owned, part) = (shard.owned(units), shard.part(units));
                assert!(owned.start == part.start && owned.end <= part.end && part.end <= units);
            }
        }
        assert_eq!(Vec::from_iter(Shard::all(4).map(|x| x.part(2))), [0..1, 0..1, 1..2, 1..2]);
        assert_eq!(Vec::from_iter(Shard::all(4).map(|x| x.part(6))), [0..2, 1..3, 3..5, 4..6]);
    }
}
