//! The cache of KV and recurrent states: how they lie in pages, the pool of those, their names, and
//! the tiers behind the pool.

mod bisect;
mod groups;
mod layout;
mod lru;
mod names;
mod pool;
mod routes;
mod slices;
mod snapshots;
mod table;
mod tiers;

pub use groups::CacheGroups;
pub(crate) use groups::NamedBlock;
pub use layout::{CacheKind, CacheLayer, CacheLayout, GroupId, LayerPlace};
pub use names::{BlockKind, CacheKey, PageChain, PageHash, page_names};
pub(crate) use pool::{KvPool, Reuse};
pub use pool::{PageChanges, PoolUsage};
pub(crate) use routes::RouteCache;
pub use slices::{PlaneSlice, StateLanes};
pub(crate) use snapshots::{Snapshot, StateBlocks};
pub(crate) use table::{PageTables, Unloaded};
pub use tiers::{Tier, TierConfig, TierStats};
