//! Launches `accept.cu`, which keeps the accepted path of each tree.

use baton_core::{GroupId, LayerPlace, TREE_NODES_MAX};
use baton_model::KvScales;

use super::{Sampler, with_limits};
use crate::{
    cache::Pool,
    error::Result,
    layers::attention::{HeadShape, StoredLayer},
    runtime::{Buffer, Kernel, Launch, Loader, Stream, kernels::accept},
    step::{Limits, Slots},
};

const ANY_LAYER: StoredLayer = StoredLayer {
    shape: HeadShape::plain(1, 1, 64),
    place: LayerPlace { group: GroupId(0), plane: 0, offset: 0, interleave: 1 },
    scales: KvScales { k: 1.0, v: 1.0 },
};

/// The layers of one shape.
struct Layers {
    kernel: Kernel,
    list: Buffer,
    count: usize,
}

pub struct Acceptor {
    shapes: Vec<Layers>,
    slots: usize,
}

impl Acceptor {
    pub fn new(
        loader: &Loader,
        stream: &Stream,
        layers: &[StoredLayer],
        limits: &Limits,
    ) -> Result<Self> {
        // Where every tree is a chain nothing has to move, and the blocks of any layer do the rest.
        let layers = if limits.branches { layers } else { &[ANY_LAYER] };
        let mut by_shape: Vec<(HeadShape, Vec<accept::Layer>)> = Vec::new();
        for &StoredLayer { shape, place, .. } in layers {
            let (plane, offset) = (place.plane as u32, place.offset as u32);
            let layer = accept::Layer { group: place.group.0, plane, offset };
            match by_shape.iter_mut().find(|(other, _)| *other == shape) {
                Some((_, list)) => list.push(layer),
                None => by_shape.push((shape, vec![layer])),
            }
        }
        let upload = |(shape, list): (HeadShape, Vec<_>)| {
            let kernel = loader.ordered(with_limits(shape.source(accept::FILE)));
            Ok(Layers { kernel, list: Buffer::holding(stream, &list)?, count: list.len() })
        };
        Ok(Self {
            shapes: by_shape.into_iter().map(upload).collect::<Result<_>>()?,
            slots: limits.slots,
        })
    }

    /// Follows the sampler, in a step of `rows` rows of which some are trees.
    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        sampler: &Sampler,
        slots: &Slots,
        pool: &Pool,
    ) -> Result<()> {
        for (index, Layers { kernel, list, count }) in self.shapes.iter().enumerate() {
            let args = accept::Args {
                step: slots.step(),
                picks: sampler.picks.address(),
                sampling: sampler.sampling.address(),
                counts: sampler.counts.address(),
                slots: slots.states(),
                page_tables: slots.page_tables(GroupId(0)),
                layers: list.address(),
                pool: pool.buffer.address(),
                page_stride: pool.plane_bytes as u64,
                num_slots: self.slots as u32,
                table_pages: slots.table_pages(),
                num_layers: *count as u32,
                pages: pool.pages as u32,
                vocab: sampler.vocab as u32,
                updates_slots: index == 0,
            };
            kernel.launch(stream, Launch::new(rows * count, TREE_NODES_MAX), &args)?;
        }
        Ok(())
    }
}
