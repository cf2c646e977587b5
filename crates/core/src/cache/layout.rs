//! Where each layer's keys and values lie in one pool of equal pages.
//!
//! Layers of one kind form groups, and a sequence has a page table for each group. Any page can
//! serve any group, so all groups share one budget.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{PlaneSlice, StateLanes};

/// Waste is judged on a sequence that is this many windows long.
const TYPICAL_WINDOWS: usize = 8;
/// A layout may take this much more memory than the tightest one, if it has fewer groups for it.
const WASTE_PERCENT_MAX: usize = 5;

/// Which positions a layer attends to, and so which of its pages a sequence must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CacheKind {
    Full,
    /// A query sees this many positions, its own included.
    Window(u32),
}

/// One layer that stores keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLayer {
    pub kind: CacheKind,
    /// The size of this layer's part of a page.
    pub page_bytes: usize,
}

/// An index into [`CacheLayout::groups`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u32);

/// A layer's part of page `p` starts at byte `(plane * pages + p) * plane_bytes + offset` of the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerPlace {
    /// The group whose page table names the layer's pages.
    pub group: GroupId,
    pub plane: usize,
    /// Of its first head.
    pub offset: usize,
    /// Its heads start this many times their size apart. Those of other layers lie between.
    pub interleave: usize,
}

/// The pool's memory is `[plane][page][plane_bytes]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// Full groups first, then window groups from the smallest window.
    pub groups: Vec<CacheKind>,
    pub planes: usize,
    /// The size of the largest layer, or of a shard's slice of that. Smaller layers share a plane.
    pub plane_bytes: usize,
    /// In the order of the layers given.
    pub layers: Vec<LayerPlace>,
    pub slice: PlaneSlice,
    pub lanes: StateLanes,
}

impl CacheLayout {
    /// Layers that are all alike make one group, with layer `i` in plane `i`. There must be a layer,
    /// and none may be empty.
    pub fn new(layers: &[CacheLayer]) -> Self {
        let plane_bytes = layers.iter().map(|layer| layer.page_bytes).max();
        let plane_bytes = plane_bytes.expect("some layer stores keys and values");

        // First each kind is packed as if it were one group, with its largest layers first.
        let mut order: Vec<_> = (0..layers.len()).collect();
        order.sort_by_key(|&at| Reverse(layers[at].page_bytes));
        let mut kinds = BTreeMap::<CacheKind, PackedPlanes>::new();
        let mut packed = vec![(0, 0); layers.len()];
        for at in order {
            let CacheLayer { kind, page_bytes } = layers[at];
            packed[at] = kinds.entry(kind).or_default().pack(page_bytes, plane_bytes);
        }

        // Then each kind's planes are cut into groups of one size.
        let planes = planes_per_page(&kinds);
        let groups_of = |(&kind, packed): (_, &PackedPlanes)| vec![kind; packed.groups(planes)];
        let groups: Vec<_> = kinds.iter().flat_map(groups_of).collect();
        let place = |(layer, (plane, offset)): (&CacheLayer, (usize, usize))| {
            let group = groups.partition_point(|&kind| kind < layer.kind) + plane / planes;
            LayerPlace {
                group: GroupId(group as u32),
                plane: plane % planes,
                offset,
                interleave: 1,
            }
        };
        let layers = layers.iter().zip(packed).map(place).collect();
        let slice = PlaneSlice::whole(plane_bytes);
        let lanes = StateLanes { held: 1, bytes: plane_bytes, offset: 0 };
        Self { groups, planes, plane_bytes, layers, slice, lanes }
    }

    pub fn page_bytes(&self) -> usize {
        self.planes * self.plane_bytes
    }

    /// The pages of a recurrent state that has `bytes` in each of its [lanes](StateLanes).
    pub fn state_pages(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.planes * self.lanes.bytes)
    }
}

/// The bytes that the layers of one kind use of each of their planes.
#[derive(Default)]
struct PackedPlanes(Vec<usize>);

impl PackedPlanes {
    /// Puts a layer into the first plane that has room. Returns that plane and the offset in it.
    fn pack(&mut self, bytes: usize, plane_bytes: usize) -> (usize, usize) {
        let fits = |used: &usize| used.next_multiple_of(bytes) + bytes <= plane_bytes;
        let plane = self.0.iter().position(fits).unwrap_or_else(|| {
            self.0.push(0);
            self.0.len() - 1
        });
        let offset = self.0[plane].next_multiple_of(bytes);
        self.0[plane] = offset + bytes;
        (plane, offset)
    }

    fn groups(&self, planes_per_page: usize) -> usize {
        self.0.len().div_ceil(planes_per_page)
    }
}

/// Pages of one plane waste least, but every group is one more page table to keep. So this takes
/// the fewest groups that waste little.
fn planes_per_page(kinds: &BTreeMap<CacheKind, PackedPlanes>) -> usize {
    let memory = |planes: usize| -> usize {
        let length = |kind| if kind == CacheKind::Full { TYPICAL_WINDOWS } else { 1 };
        kinds.iter().map(|(&kind, packed)| packed.groups(planes) * planes * length(kind)).sum()
    };
    let groups = |planes| kinds.values().map(|packed| packed.groups(planes)).sum::<usize>();
    let most = kinds.values().map(|packed| packed.0.len()).max().unwrap_or(1);
    (1..=most)
        .filter(|&planes| memory(planes) * 100 <= memory(1) * (100 + WASTE_PERCENT_MAX))
        .min_by_key(|&planes| (groups(planes), planes))
        .unwrap_or(1)
}
