//! Rendezvous hashing. Every gateway of every release must rank workers alike.

/// Names requests that belong on one worker, such as the turns of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AffinityKey(pub u64);

impl AffinityKey {
    pub fn new(name: &str) -> Self {
        Self(u64::from_le_bytes(blake3::hash(name.as_bytes()).as_bytes().as_chunks().0[0]))
    }

    /// The key belongs to the worker for whose own key this is highest.
    pub(crate) fn score(self, worker: Self) -> u64 {
        // The finaliser of SplitMix64.
        let mut x = self.0 ^ worker.0;
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }
}
