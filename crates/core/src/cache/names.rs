//! Names for KV pages. Equal names mean equal keys and values that the same audience may read.

use super::bisect::largest_below;
use crate::{CacheKind, ImageDigest, PAGE_TOKENS, Request, TokenId};

/// Requests share cached pages only when their keys are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheKey(pub [u8; 32]);

impl CacheKey {
    pub fn new(tenant: &str, cache_salt: &str) -> Self {
        Self(hash_fields("baton cache key", [tenant.as_bytes(), cache_salt.as_bytes()]))
    }
}

/// What a cached block holds of its 16 positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockKind {
    /// Their keys and values, in the groups of one kind.
    Kv(CacheKind),
    /// The recurrent state after the last of them.
    State,
}

impl From<CacheKind> for BlockKind {
    fn from(kind: CacheKind) -> Self {
        Self::Kv(kind)
    }
}

/// Names a full page by its tokens and all that came before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageHash(pub [u8; 32]);

impl PageHash {
    /// The first 64 bits: enough to route by, never to share a page by.
    pub fn prefix(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    /// The name of the same positions in a block of `kind`. Full groups use the name as it is.
    pub(crate) fn in_kind(mut self, kind: impl Into<BlockKind>) -> Self {
        let prefix = Self::prefix_in_kind(self.prefix(), kind);
        self.0[..size_of::<u64>()].copy_from_slice(&prefix.to_le_bytes());
        self
    }

    /// The prefix under which a worker reports the same positions in a block of `kind`.
    pub fn prefix_in_kind(prefix: u64, kind: impl Into<BlockKind>) -> u64 {
        match kind.into() {
            BlockKind::Kv(CacheKind::Full) => prefix,
            BlockKind::Kv(CacheKind::Window(tokens)) => prefix ^ u64::from(tokens),
            BlockKind::State => !prefix,
        }
    }
}

/// The names of one request's pages, each worked out once, when it is first needed.
#[derive(Clone, Debug)]
pub struct PageChain {
    /// The root, and then a name for each page.
    hashes: Vec<PageHash>,
    /// Where each image starts. It enters the name of that page, and so of all later ones.
    images: Vec<(u32, ImageDigest)>,
}

impl PageChain {
    /// Everything beside the tokens that tells pages apart goes in here.
    pub fn new(numerics_class: &str, request: &Request) -> Self {
        let fields = [numerics_class.as_bytes(), &request.cache_key.0];
        let images = request.images.iter().map(|image| (image.span.start, image.digest)).collect();
        let mut root = hash_fields("baton page root", fields);
        if let Some(adapter) = &request.adapter {
            root = hash_fields("baton page root with an adapter", [&root, &adapter.digest.0]);
        }
        Self { hashes: vec![PageHash(root)], images }
    }

    /// The name of page `index`, if `tokens`, which are the request's, fill it.
    pub fn get(&mut self, tokens: &[TokenId], index: usize) -> Option<PageHash> {
        let (full_pages, _) = tokens.as_chunks::<PAGE_TOKENS>();
        for page in full_pages.get(..=index)?.iter().skip(self.hashes.len() - 1) {
            let (parent, bytes) =
                (self.hashes[self.hashes.len() - 1], page.map(TokenId::to_le_bytes));
            let mut hash = blake3::keyed_hash(&parent.0, bytes.as_flattened());
            let is_here = |start: u32| start as usize / PAGE_TOKENS == self.hashes.len() - 1;
            for (start, digest) in self.images.iter().filter(|(start, _)| is_here(*start)) {
                let image = [&start.to_le_bytes()[..], &digest.0].concat();
                hash = blake3::keyed_hash(hash.as_bytes(), &image);
            }
            self.hashes.push(PageHash(hash.into()));
        }
        Some(self.hashes[index + 1])
    }

    /// How many of the pages that both have named so far are the same. A name covers all that
    /// came before it, so the first difference is found by bisection.
    pub(crate) fn common_pages(&self, other: &Self) -> usize {
        let too_many = self.hashes.len().min(other.hashes.len());
        largest_below(too_many, |pages| self.hashes[pages] == other.hashes[pages])
    }
}

/// The names of all full pages of `request`.
pub fn page_names(numerics_class: &str, request: &Request) -> Vec<PageHash> {
    let mut chain = PageChain::new(numerics_class, request);
    (0..).map_while(|index| chain.get(&request.tokens, index)).collect()
}

/// Each field goes in after its length, so that no two lists of fields read alike.
fn hash_fields(context: &str, fields: [&[u8]; 2]) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new_derive_key(context);
    for field in fields {
        hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(class: &str, pages: &str) -> PageChain {
        let request = Request::new(pages.chars().flat_map(|it| [it.into(); PAGE_TOKENS]).collect());
        let mut chain = PageChain::new(class, &request);
        chain.get(&request.tokens, pages.len().saturating_sub(1));
        chain
    }

    #[test]
    fn chains_have_their_pages_in_common_up_to_the_first_difference() {
        let own = chain("a", "abcde");
        for (pages, want) in [("", 0), ("xbcde", 0), ("ab", 2), ("abcxe", 3), ("abcdef", 5)] {
            assert_eq!(own.common_pages(&chain("a", pages)), want, "{pages}");
        }
        assert_eq!(own.common_pages(&chain("b", "abcde")), 0);
    }
}
