//! What a model's attention layers have in common: the pool's layout, and the plans of their work.

use baton_core::{CacheKind, CacheLayout, LayerPlace};
use baton_model::{Attention, Decoder, ImageSight, KvScales};

use super::{HeadShape, Planner};
use crate::{
    CudaError,
    error::Result,
    layers::{Builder, latent::LatentLayers},
    step::ItemPlanner,
};

const UNSCALED: KvScales = KvScales { k: 1.0, v: 1.0 };

/// A layer that stores keys and values. Later layers may read them too.
#[derive(Clone, Copy)]
pub struct StoredLayer {
    pub shape: HeadShape,
    pub place: LayerPlace,
    /// By which the pool's values must be multiplied.
    pub scales: KvScales,
}

pub struct AttentionLayers {
    pub layout: CacheLayout,
    pub stored: Vec<StoredLayer>,
    /// A decoder that has these has no other attention.
    pub latent: LatentLayers,
    planners: Vec<Planner>,
}

/// Of a layer that has its plane to itself, and sees only text.
pub fn shape_of(attention: &Attention, fp8_kv: bool) -> HeadShape {
    let &Attention { heads, kv_heads, head_dim, ref sinks, .. } = attention;
    HeadShape { fp8_kv, has_sinks: sinks.is_some(), ..HeadShape::plain(heads, kv_heads, head_dim) }
}

impl AttentionLayers {
    /// With `one_table`, windows free no pages, and all layers make one group.
    pub fn new(
        builder: &Builder,
        decoder: &Decoder,
        one_table: bool,
        sight: ImageSight,
    ) -> Result<Self> {
        let (fp8_kv, latent) = (builder.fp8.kv, LatentLayers::new(builder, decoder)?);
        let (shape, shard) = (|attention: &Attention| shape_of(attention, fp8_kv), builder.shard);
        decoder.attentions().try_for_each(|attention| shape(attention).check())?;
        let mut layers = decoder.cache_layers(|attention| shape(attention).page_bytes());
        layers.extend(&latent.cache);
        if one_table {
            layers.iter_mut().for_each(|layer| layer.kind = CacheKind::Full);
        }
        let layout = decoder.cache_layout(&layers, shard).map_err(CudaError::Unsupported)?;
        let storing = decoder.attentions().filter_map(|x| Some((x, x.kv.as_ref()?)));
        let stored = storing.zip(&layout.layers).map(|((attention, kv), &place)| StoredLayer {
            shape: HeadShape {
                interleave: place.interleave,
                two_way: sight.is_two_way(attention.window.is_some()),
                ..shape(&attention.part(shard))
            },
            place,
            scales: kv.scales.filter(|_| fp8_kv).unwrap_or(UNSCALED),
        });
        Ok(Self { stored: stored.collect(), layout, latent, planners: Vec::new() })
    }

    /// The index of `planner`. Layers with equal ones share their lists of items.
    pub(super) fn planner(&mut self, planner: Planner) -> usize {
        self.planners.iter().position(|other| *other == planner).unwrap_or_else(|| {
            self.planners.push(planner);
            self.planners.len() - 1
        })
    }

    pub fn planners(&self) -> Vec<Box<dyn ItemPlanner>> {
        let latent = self.latent.planners.iter().map(|&planner| Box::new(planner) as _);
        self.planners.iter().map(|&planner| Box::new(planner) as _).chain(latent).collect()
    }
}
