//! The pool of KV pages. A page is contiguous: its planes one after another, and in each the layers
//! that a [`CacheLayout`] puts there. A layer has a block of keys then values for each KV head.
//! A shard's pool has only its slice of each plane.
//!
//! Both are laid out as panels for the product kernel: keys as `[head_dim, 16 tokens]`, and values
//! as `[16 tokens, 16 dimensions]` for each sixteen dimensions of the head.
//!
//! Latent attention has no heads. A page of its entries, or of an indexer's keys, is a row for each
//! token.
//!
//! Recurrent states take whole pages of the same pool.

use std::{ops::Range, sync::Arc};

use baton_core::{
    CacheGroups, CacheKind, CacheLayer, CacheLayout, LayerPlace, PAGE_TOKENS, PageId, Shard,
};
use baton_engine::{DeviceError, ExecutorConfig, PageStore, ShardLink};
use baton_model::{Attention, DType, Decoder};
use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, slice::HalfFloatSliceExt};

use crate::{
    SystemMemory, memory,
    page_store::PageMemory,
    page_table::PageTable,
    simd::{Element, LANES, Lanes},
    state::{PendingInputs, StateShape},
};

const _: () = assert!(PAGE_TOKENS == LANES, "a page of keys is one panel");

/// A CPU cannot decode enough sequences at once to use more, unless one context needs it.
const DEFAULT_BYTES: u64 = 4 << 30;

/// The type that keys and values are stored in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvDType {
    #[default]
    F32,
    Bf16,
}

impl From<KvDType> for DType {
    fn from(dtype: KvDType) -> Self {
        match dtype {
            KvDType::F32 => Self::F32,
            KvDType::Bf16 => Self::Bf16,
        }
    }
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub(crate) struct KvHead {
    /// Among the layers that store KV.
    pub layer: usize,
    pub head: usize,
}

pub(crate) struct KvCache {
    memory: PageMemory,
    pub dtype: KvDType,
    pub pages: u32,
    pub layout: CacheLayout,
    /// The pages of one recurrent state.
    pub state_pages: usize,
    pub pending: PendingInputs,
    page_bytes: usize,
    layers: Vec<StoredLayer>,
    /// For each cache layer of latent attention, the bytes of a page that it has.
    row_layers: Vec<Range<usize>>,
}

/// One layer's part of a page.
struct StoredLayer {
    group: usize,
    /// Where in the page it starts.
    start: usize,
    kv_heads: usize,
    head_dim: usize,
    block_bytes: usize,
    /// From one head's block to the next.
    head_stride: usize,
}

impl KvCache {
    /// The model's pool, and one of as many pages for its drafter.
    pub fn pair(
        decoder: &Decoder,
        drafter: Option<&Decoder>,
        config: &ExecutorConfig,
        dtype: KvDType,
        link: &ShardLink,
    ) -> Result<(Self, Option<Self>), DeviceError> {
        let layers = |x: &Decoder| cache_layers(x, dtype);
        let shard = link.shard;
        let layout = decoder.cache_layout(&layers(decoder), shard).map_err(DeviceError)?;
        // A drafter has one page table, so it keeps the pages that leave its windows.
        let drafter = drafter.map(|drafter| {
            let mut layers = layers(drafter);
            layers.iter_mut().for_each(|layer| layer.kind = CacheKind::Full);
            (drafter, CacheLayout::new(&layers))
        });
        let bytes =
            shard.count * layout.page_bytes() + drafter.as_ref().map_or(0, |(_, x)| x.page_bytes());
        let groups =
            CacheGroups::new(&layout.groups).with_state(state_pages(decoder, &layout, shard));
        let pages = page_count(config, bytes as u64, &groups, SystemMemory::now().available)?;
        let pages = link.min(pages as usize)? as u32;
        let pool = |(decoder, layout), shard| Self::new(decoder, layout, pages, dtype, shard);
        let drafter = drafter.map(|drafter| pool(drafter, Shard::default()));
        Ok((pool((decoder, layout), shard)?, drafter.transpose()?))
    }

    fn new(
        decoder: &Decoder,
        layout: CacheLayout,
        pages: u32,
        dtype: KvDType,
        shard: Shard,
    ) -> Result<Self, DeviceError> {
        let layer = |(attention, place): (&Attention, &LayerPlace)| StoredLayer {
            group: place.group.0 as usize,
            start: place.plane * layout.plane_bytes + place.offset,
            kv_heads: shard.part(attention.kv_heads).len(),
            head_dim: attention.head_dim,
            block_bytes: block_bytes(attention, dtype),
            head_stride: place.interleave * block_bytes(attention, dtype),
        };
        let storing = decoder.attentions().filter(|attention| attention.kv.is_some());
        let rows = |(layer, place): (CacheLayer, &LayerPlace)| {
            let start = place.plane * layout.plane_bytes + place.offset;
            start..start + layer.page_bytes
        };
        let page_bytes = layout.page_bytes();
        Ok(Self {
            memory: PageMemory::new(memory::allocate(pages as usize * page_bytes, "the KV cache")?),
            dtype,
            pages,
            state_pages: state_pages(decoder, &layout, shard),
            pending: PendingInputs::new(),
            page_bytes,
            layers: storing.zip(&layout.layers).map(layer).collect(),
            row_layers: row_layers(decoder, dtype)
                .into_iter()
                .zip(&layout.layers)
                .map(rows)
                .collect(),
            layout,
        })
    }

    /// Forgets what the pages hold, and gives their memory back to the system.
    pub fn discard(&mut self) -> Result<(), DeviceError> {
        self.pending = PendingInputs::new();
        self.memory.discard()
    }

    /// The index of the page table that names a layer's pages.
    pub fn group_of(&self, layer: usize) -> usize {
        self.layers[layer].group
    }

    fn block_start(&self, page: PageId, KvHead { layer, head }: KvHead) -> usize {
        let layer = &self.layers[layer];
        page.0 as usize * self.page_bytes + layer.start + head * layer.head_stride
    }

    fn block<T: Element>(&self, page: PageId, head: KvHead) -> &[Lanes<T>] {
        cast_slice(
            self.memory.get(self.block_start(page, head), self.layers[head.layer].block_bytes),
        )
    }

    /// For each dimension, its value in each token of the page.
    pub fn keys<T: Element>(&self, page: PageId, head: KvHead) -> &[Lanes<T>] {
        &self.block(page, head)[..self.layers[head.layer].head_dim]
    }

    /// For each token of the page, the sixteen dimensions from `16 * panel`.
    pub fn values<T: Element>(&self, page: PageId, head: KvHead, panel: usize) -> &[Lanes<T>] {
        let head_dim = self.layers[head.layer].head_dim;
        &self.block(page, head)[head_dim + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    /// Stores the key and value of the page's token `offset`.
    pub fn write<T: Element>(
        &mut self,
        page: PageId,
        head: KvHead,
        offset: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let (start, layer) = (self.block_start(page, head), &self.layers[head.layer]);
        let block: &mut [Lanes<T>] = cast_slice_mut(self.memory.get_mut(start, layer.block_bytes));
        let (keys, values) = block.split_at_mut(layer.head_dim);
        for (tokens, &x) in keys.iter_mut().zip(key) {
            tokens[offset] = T::narrow(x);
        }
        for (panel, part) in values.chunks_exact_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
            for (stored, &x) in panel[offset].iter_mut().zip(part) {
                *stored = T::narrow(x);
            }
        }
    }

    /// The bytes of the pool that hold the row of a page's token `offset`.
    fn row(&self, layer: usize, (page, offset): (PageId, usize)) -> Range<usize> {
        let (rows, page_start) = (&self.row_layers[layer], page.0 as usize * self.page_bytes);
        let row_bytes = rows.len() / PAGE_TOKENS;
        let start = page_start + rows.start + offset * row_bytes;
        start..start + row_bytes
    }

    pub fn write_row(&mut self, layer: usize, token: (PageId, usize), values: &[f32]) {
        let row = self.row(layer, token);
        let row = self.memory.get_mut(row.start, row.len());
        match self.dtype {
            KvDType::F32 => row.copy_from_slice(cast_slice(values)),
            KvDType::Bf16 => cast_slice_mut::<_, bf16>(row).convert_from_f32_slice(values),
        }
    }

    /// Fills `values` from the start of the row.
    pub fn read_row(&self, layer: usize, token: (PageId, usize), values: &mut [f32]) {
        let bytes = values.len() * DType::from(self.dtype).bytes();
        let row = self.memory.get(self.row(layer, token).start, bytes);
        match self.dtype {
            KvDType::F32 => values.copy_from_slice(cast_slice(row)),
            KvDType::Bf16 => cast_slice::<_, bf16>(row).convert_to_f32_slice(values),
        }
    }

    /// Copies a sequence's keys and values, in every layer, from one position to another.
    pub fn copy_position(&mut self, tables: &[PageTable], from: usize, to: usize) {
        for layer in 0..self.row_layers.len() {
            let row = |x| self.row(layer, (tables[0].page_of(x), x % PAGE_TOKENS));
            let (from, to) = (row(from), row(to));
            self.memory.copy_within(from, to.start);
        }
        let value_bytes = DType::from(self.dtype).bytes();
        let row_bytes = LANES * value_bytes;
        for (layer, &StoredLayer { group, kv_heads, head_dim, .. }) in
            self.layers.iter().enumerate()
        {
            let keys = (0..head_dim).map(|dim| (dim * row_bytes, value_bytes));
            let values = (0..head_dim.div_ceil(LANES)).map(|panel| head_dim + panel * PAGE_TOKENS);
            // Where each part of a page's first token starts, and its length, which is its stride too.
            let parts = keys.chain(values.map(|row| (row * row_bytes, row_bytes)));
            for head in (0..kv_heads).map(|head| KvHead { layer, head }) {
                for (start, len) in parts.clone() {
                    let [from, to] = [from, to].map(|position| {
                        let block = self.block_start(tables[group].page_of(position), head);
                        block + start + position % PAGE_TOKENS * len
                    });
                    self.memory.copy_within(from..from + len, to);
                }
            }
        }
    }

    /// Fills `state` with one layer's matrices and history, from the state in `pages`. The layers before
    /// it have `offset` bytes in all lanes together.
    pub fn read_state(
        &self,
        pages: &[PageId],
        offset: usize,
        shape: StateShape,
        state: &mut [f32],
    ) {
        for (start, values) in self.state_parts(pages, offset, shape) {
            let bytes: &mut [u8] = cast_slice_mut(&mut state[values]);
            bytes.copy_from_slice(self.memory.get(start, bytes.len()));
        }
    }

    pub fn write_state(
        &mut self,
        pages: &[PageId],
        offset: usize,
        shape: StateShape,
        matrices: &[f32],
        history: &[f32],
    ) {
        for (start, values) in self.state_parts(pages, offset, shape) {
            let bytes: &[u8] = cast_slice(match values.start.checked_sub(matrices.len()) {
                None => &matrices[values],
                Some(first) => &history[first..][..values.len()],
            });
            self.memory.get_mut(start, bytes.len()).copy_from_slice(bytes);
        }
    }

    /// Cuts a layer's state at the edges of its lanes' cells. For each part it gives where in the pool it
    /// starts, and which of the state's values it has.
    fn state_parts(
        &self,
        pages: &[PageId],
        offset: usize,
        shape: StateShape,
    ) -> Vec<(usize, Range<usize>)> {
        let (CacheLayout { planes, plane_bytes, lanes, .. }, mut parts) =
            (&self.layout, Vec::new());
        for lane in 0..lanes.held {
            let mut byte = offset / lanes.held;
            for mut run in shape.runs(lane, lanes.held) {
                while !run.is_empty() {
                    let (cell, within) = (byte / lanes.bytes, byte % lanes.bytes);
                    let plane = pages[cell / planes].0 as usize * planes + cell % planes;
                    let start = plane * plane_bytes + lanes.offset + lane * lanes.bytes + within;
                    let len = run.len().min((lanes.bytes - within) / size_of::<f32>());
                    parts.push((start, run.start..run.start + len));
                    (run.start, byte) = (run.start + len, byte + len * size_of::<f32>());
                }
            }
        }
        parts
    }

    pub fn page_bytes(&self, page: PageId) -> &[u8] {
        self.memory.get(page.0 as usize * self.page_bytes, self.page_bytes)
    }

    /// One for the pools of all shards, each of which calls this.
    pub fn store(&self, link: &ShardLink) -> Result<Arc<dyn PageStore>, DeviceError> {
        self.memory.store(&self.layout, link)
    }

    /// All ones is a NaN in every type.
    pub fn fill_with_nan(&mut self) {
        self.memory.get_mut(0, self.memory.size()).fill(u8::MAX);
        self.pending.values_mut().for_each(|inputs| inputs.fill(f32::NAN));
    }
}

/// Those of the whole decoder.
pub(crate) fn cache_layers(decoder: &Decoder, dtype: KvDType) -> Vec<CacheLayer> {
    [decoder.cache_layers(|x| x.kv_heads * block_bytes(x, dtype)), row_layers(decoder, dtype)]
        .concat()
}

fn state_pages(decoder: &Decoder, layout: &CacheLayout, shard: Shard) -> usize {
    layout.state_pages(StateShape::bytes_of_each(decoder, shard).sum::<usize>() / layout.lanes.held)
}

fn block_bytes(&Attention { head_dim, .. }: &Attention, dtype: KvDType) -> usize {
    PAGE_TOKENS * (head_dim + head_dim.next_multiple_of(LANES)) * DType::from(dtype).bytes()
}

fn row_layers(decoder: &Decoder, dtype: KvDType) -> Vec<CacheLayer> {
    decoder.latent_cache_layers(|width| PAGE_TOKENS * width * DType::from(dtype).bytes())
}

fn page_count(
    config: &ExecutorConfig,
    page_bytes: u64,
    cache: &CacheGroups,
    available: u64,
) -> Result<u32, DeviceError> {
    let (groups, states) = (cache.count() as u64, cache.pages_needed(0) as u64);
    let pages = match config.kv_cache_tokens {
        Some(tokens) => (tokens / PAGE_TOKENS as u64).saturating_mul(groups),
        None => {
            let context =
                u64::from(config.max_model_len.div_ceil(PAGE_TOKENS as u32)) * groups + states;
            let bytes =
                (context * page_bytes).clamp(DEFAULT_BYTES.min(available / 4), available / 2);
            (bytes / page_bytes).min(context * u64::from(config.max_num_seqs))
        }
    };
    let pages_max = (available / page_bytes).min(u32::MAX.into());
    if (groups..=pages_max).contains(&pages) {
        return Ok(pages as u32);
    }
    Err(DeviceError(format!(
        "the KV cache would hold {} tokens, but it needs at least {PAGE_TOKENS} and the {} MiB of \
         free memory fit at most {}; change --kv-cache-tokens or free some memory",
        pages / groups * PAGE_TOKENS as u64,
        available >> 20,
        pages_max / groups * PAGE_TOKENS as u64,
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With pages of 1 MiB.
    #[track_caller]
    fn check(seqs: u32, context: u32, tokens: Option<u64>, free_gib: u64, want: Option<u32>) {
        let config = ExecutorConfig {
            max_num_seqs: seqs,
            max_num_batched_tokens: 512,
            max_model_len: context,
            kv_cache_tokens: tokens,
            capture: Vec::new(),
            speculation: None,
            adapters: None,
        };
        assert_eq!(
            page_count(&config, 1 << 20, &CacheGroups::default(), free_gib << 30).ok(),
            want
        );
    }

    #[test]
    fn the_pool_is_sized_from_memory() {
        check(256, 8192, None, 64, Some(4096)); // the default
        check(256, 8192, None, 4, Some(1024)); // a quarter of a small machine
        check(256, 131_072, None, 64, Some(8192)); // one whole context
        check(256, 131_072, None, 8, Some(4096)); // but at most half of memory
        check(2, 100, None, 64, Some(14)); // no more than the slots can use
        check(256, 8192, None, 0, None);
        check(256, 8192, Some(47), 1, Some(2));
        check(256, 8192, Some(15), 1, None);
        check(256, 8192, Some(u64::MAX), 1, None);
    }
}
