//! How shards share a page.
//!
//! Whatever a page holds, each of its planes is ordered by head: layers that share a plane take
//! turns head by head, and a recurrent state has a lane for each of its key heads. So a shard keeps
//! the same slice of every plane, and the slices together are the page of an unsharded pool. That is
//! the form in which pages leave a device, whatever its number of shards.

use std::ops::Range;

use super::{CacheLayer, CacheLayout};
use crate::Shard;

/// A GPU moves a state in pieces of this size, and none may cross from one plane to the next.
const LANE_ALIGNMENT: usize = 512;

/// What one shard has of each plane of a page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlaneSlice {
    pub whole_bytes: usize,
    /// The bytes that it has room for, and imports.
    pub held: Range<usize>,
    /// Those of them that it exports. Each byte of a plane has one owner, which computes it.
    pub owned: Range<usize>,
}

impl PlaneSlice {
    pub fn whole(bytes: usize) -> Self {
        Self { whole_bytes: bytes, held: 0..bytes, owned: 0..bytes }
    }
}

/// A recurrent state is cut by key head into equal lanes, which lie side by side in every plane. A
/// lane is a flat array over cells: cell `c` is in plane `c % planes` of the state's page `c / planes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateLanes {
    /// How many this shard has.
    pub held: usize,
    /// Of one cell.
    pub bytes: usize,
    /// Where the first of them starts in the shard's slice of a plane.
    pub offset: usize,
}

impl CacheLayout {
    /// One shard's pool, which has the groups, planes and pages of the whole. `heads` has the KV heads
    /// of each of `layers`, and `state_heads` the key heads of each recurrent layer. Each of those
    /// numbers divides that of the shards, or is a multiple of it.
    ///
    /// `None` if the heads do not fall into slices. They always do for a single shard.
    pub fn of_shard(
        layers: &[CacheLayer],
        heads: &[usize],
        state_heads: &[usize],
        shard: Shard,
    ) -> Option<Self> {
        let mut layout = Self::new(layers);
        let whole_bytes = layout.plane_bytes;
        let cells = whole_bytes / gcd(whole_bytes, LANE_ALIGNMENT);
        let lanes = state_heads.iter().copied().fold(cells, gcd);
        let lanes_fit = |&heads: &usize| heads == lanes || lanes.is_multiple_of(shard.count);
        let spans_its_plane = |(layer, &heads): (&CacheLayer, &usize)| {
            heads == 1 || whole_bytes.is_multiple_of(layer.page_bytes)
        };
        let fits =
            state_heads.iter().all(lanes_fit) && layers.iter().zip(heads).all(spans_its_plane);
        if !fits && !shard.is_whole() {
            return None;
        }

        let slices = heads.iter().chain(state_heads).copied().fold(shard.count, gcd);
        layout.plane_bytes = whole_bytes / slices;
        let start = shard.part(slices).start * layout.plane_bytes;
        let (held, owned) = (start..start + layout.plane_bytes, shard.owned(whole_bytes));
        layout.slice = PlaneSlice { whole_bytes, held, owned };

        let mut heads_of_plane = vec![None; layout.groups.len() * layout.planes];
        for ((place, layer), &heads) in layout.layers.iter_mut().zip(layers).zip(heads) {
            let plane = &mut heads_of_plane[place.group.0 as usize * layout.planes + place.plane];
            assert_eq!(*plane.get_or_insert(heads), heads, "layers that share a plane are alike");
            place.interleave = whole_bytes / layer.page_bytes;
            let before = shard.part(heads).start * place.interleave * layer.page_bytes;
            place.offset = (before + place.offset) / heads - start;
        }
        if !state_heads.is_empty() {
            let (own, bytes) = (shard.part(lanes), whole_bytes / lanes);
            layout.lanes = StateLanes { held: own.len(), bytes, offset: own.start * bytes - start };
        }
        Some(layout)
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
