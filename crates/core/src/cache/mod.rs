//! The KV cache: how layers lie in pages, the pool of those pages, and their names.

mod groups;
mod layout;
mod lru;
mod names;
mod pool;
mod table;

pub use groups::CacheGroups;
pub(crate) use groups::NamedBlock;
pub use layout::{CacheKind, CacheLayer, CacheLayout, GroupId, LayerPlace};
pub use names::{CacheKey, PageChain, PageHash, page_names};
pub(crate) use pool::{KvPool, Reuse};
pub use pool::{PageChanges, PoolUsage};
pub(crate) use table::PageTables;
