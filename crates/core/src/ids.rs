//! One type for each kind of id, so that a page cannot pass for a slot.

/// An index into the model's vocabulary.
pub type TokenId = u32;

/// Tokens whose keys and values one KV page holds.
pub const PAGE_TOKENS: usize = 16;

/// Names a request on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Whose a request is. A worker shares its slots, pages and queue equally among tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u64);

impl TenantId {
    /// The same on every gateway.
    pub fn new(name: &str) -> Self {
        let hash = blake3::hash(name.as_bytes());
        Self(u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]))
    }
}

/// A page of the KV pool, below the executor's page count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

/// The executor's state for one running sequence, below `max_num_seqs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub u32);
