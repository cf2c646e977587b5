//! Names for KV pages. Equal names mean equal keys and values that the same audience may read.

use crate::{PAGE_TOKENS, TokenId};

/// Requests share cached pages only when their keys are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheKey(pub [u8; 32]);

impl CacheKey {
    pub fn new(tenant: &str, cache_salt: &str) -> Self {
        Self(hash_fields("baton cache key", [tenant.as_bytes(), cache_salt.as_bytes()]))
    }
}

/// Names a full page by its tokens and all that came before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHash([u8; 32]);

impl PageHash {
    /// The parent of a sequence's first page.
    pub fn root(numerics_class: &str, key: CacheKey) -> Self {
        Self(hash_fields("baton page root", [numerics_class.as_bytes(), &key.0]))
    }

    /// The name of the page that follows this one and holds `tokens`.
    pub fn child(&self, tokens: &[TokenId; PAGE_TOKENS]) -> Self {
        let bytes = tokens.map(TokenId::to_le_bytes);
        Self(blake3::keyed_hash(&self.0, bytes.as_flattened()).into())
    }

    /// The names of the full pages of `tokens`, which follow this one.
    pub fn chain(mut self, tokens: &[TokenId]) -> impl Iterator<Item = Self> {
        tokens.as_chunks().0.iter().map(move |tokens| {
            self = self.child(tokens);
            self
        })
    }

    /// The first 64 bits: enough to route by, never to share a page by.
    pub fn prefix(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }
}

/// Each field goes in after its length, so that no two lists of fields read alike.
fn hash_fields(context: &str, fields: [&[u8]; 2]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new_derive_key(context);
    for field in fields {
        hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
    }
    hasher.finalize().into()
}
