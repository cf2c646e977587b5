//! The KV cache: how layers lie in pages, the pool of those pages, and their names.

mod layout;
mod lru;
mod names;
mod pool;

pub use layout::{CacheKind, CacheLayer, CacheLayout, GroupId, LayerPlace};
pub use names::{CacheKey, PageHash};
pub(crate) use pool::KvPool;
pub use pool::{PageChanges, PoolUsage};
