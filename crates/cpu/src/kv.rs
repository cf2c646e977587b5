//! The pool of KV pages. A page is contiguous, `[layers, kv_heads]` blocks of keys then values.
//!
//! Both are laid out as panels for the product kernel: keys as `[head_dim, 16 tokens]`, and values
//! as `[16 tokens, 16 dimensions]` for each sixteen dimensions of the head.

use std::sync::Arc;

use baton_core::{PAGE_TOKENS, PageId};
use baton_engine::{DeviceError, ExecutorConfig, PageLayout, PageStore};
use baton_model::{DType, ModelSpec};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::{
    memory,
    page_store::PageMemory,
    simd::{Element, LANES, Lanes},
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
    pub layer: usize,
    pub head: usize,
}

pub(crate) struct KvCache {
    memory: PageMemory,
    pub dtype: KvDType,
    pub pages: u32,
    page_bytes: usize,
    block_bytes: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl KvCache {
    /// The model's pool, and one of as many pages for its drafter.
    pub fn pair(
        spec: &ModelSpec,
        drafter: Option<&ModelSpec>,
        config: &ExecutorConfig,
        dtype: KvDType,
    ) -> Result<(Self, Option<Self>), DeviceError> {
        let bytes = page_bytes(spec, dtype) + drafter.map_or(0, |spec| page_bytes(spec, dtype));
        let pages = page_count(config, bytes as u64, memory::available_bytes())?;
        let pool = |spec| Self::new(spec, pages, dtype);
        Ok((pool(spec)?, drafter.map(pool).transpose()?))
    }

    fn new(spec: &ModelSpec, pages: u32, dtype: KvDType) -> Result<Self, DeviceError> {
        let (block_bytes, page_bytes) = (block_bytes(spec, dtype), page_bytes(spec, dtype));
        Ok(Self {
            memory: PageMemory::new(memory::allocate(pages as usize * page_bytes, "the KV cache")?),
            dtype,
            pages,
            page_bytes,
            block_bytes,
            kv_heads: spec.num_kv_heads,
            head_dim: spec.head_dim,
        })
    }

    fn block_start(&self, page: PageId, KvHead { layer, head }: KvHead) -> usize {
        page.0 as usize * self.page_bytes + (layer * self.kv_heads + head) * self.block_bytes
    }

    fn block<T: Element>(&self, page: PageId, head: KvHead) -> &[Lanes<T>] {
        cast_slice(self.memory.get(self.block_start(page, head), self.block_bytes))
    }

    /// For each dimension, its value in each token of the page.
    pub fn keys<T: Element>(&self, page: PageId, head: KvHead) -> &[Lanes<T>] {
        &self.block(page, head)[..self.head_dim]
    }

    /// For each token of the page, the sixteen dimensions from `16 * panel`.
    pub fn values<T: Element>(&self, page: PageId, head: KvHead, panel: usize) -> &[Lanes<T>] {
        &self.block(page, head)[self.head_dim + panel * PAGE_TOKENS..][..PAGE_TOKENS]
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
        let start = self.block_start(page, head);
        let block: &mut [Lanes<T>] = cast_slice_mut(self.memory.get_mut(start, self.block_bytes));
        let (keys, values) = block.split_at_mut(self.head_dim);
        for (tokens, &x) in keys.iter_mut().zip(key) {
            tokens[offset] = T::narrow(x);
        }
        for (panel, part) in values.chunks_exact_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
            for (stored, &x) in panel[offset].iter_mut().zip(part) {
                *stored = T::narrow(x);
            }
        }
    }

    /// Copies a sequence's keys and values, in every layer, from one position to another.
    pub fn copy_position(&mut self, pages: &[PageId], from: usize, to: usize) {
        let value_bytes = DType::from(self.dtype).bytes();
        let (row_bytes, panels) = (LANES * value_bytes, self.head_dim.div_ceil(LANES));
        let keys = (0..self.head_dim).map(|dim| (dim * row_bytes, value_bytes));
        let values = (0..panels).map(|panel| self.head_dim + panel * PAGE_TOKENS);
        // Where each part of the page's first token starts, and its length, which is also its stride.
        let parts = keys.chain(values.map(|row| (row * row_bytes, row_bytes)));
        for block in (0..self.page_bytes).step_by(self.block_bytes) {
            for (start, len) in parts.clone() {
                let [from, to] = [from, to].map(|position| {
                    let page = pages[position / PAGE_TOKENS].0 as usize * self.page_bytes;
                    page + block + start + position % PAGE_TOKENS * len
                });
                self.memory.copy_within(from..from + len, to);
            }
        }
    }

    pub fn page_bytes(&self, page: PageId) -> &[u8] {
        self.memory.get(page.0 as usize * self.page_bytes, self.page_bytes)
    }

    pub fn store(&self) -> Arc<dyn PageStore> {
        let plane_bytes = self.kv_heads * self.block_bytes;
        self.memory.store(PageLayout { planes: self.page_bytes / plane_bytes, plane_bytes })
    }

    /// All ones is a NaN in every type.
    pub fn fill_with_nan(&mut self) {
        self.memory.get_mut(0, self.memory.size()).fill(u8::MAX);
    }
}

fn block_bytes(spec: &ModelSpec, dtype: KvDType) -> usize {
    let values = PAGE_TOKENS * (spec.head_dim + spec.head_dim.next_multiple_of(LANES));
    values * DType::from(dtype).bytes()
}

fn page_bytes(spec: &ModelSpec, dtype: KvDType) -> usize {
    spec.layers.len() * spec.num_kv_heads * block_bytes(spec, dtype)
}

fn page_count(
    config: &ExecutorConfig,
    page_bytes: u64,
    available: u64,
) -> Result<u32, DeviceError> {
    let pages = match config.kv_cache_tokens {
        Some(tokens) => tokens / PAGE_TOKENS as u64,
        None => {
            let context = u64::from(config.max_model_len.div_ceil(PAGE_TOKENS as u32));
            let bytes =
                (context * page_bytes).clamp(DEFAULT_BYTES.min(available / 4), available / 2);
            (bytes / page_bytes).min(context * u64::from(config.max_num_seqs))
        }
    };
    let pages_max = (available / page_bytes).min(u32::MAX.into());
    if (1..=pages_max).contains(&pages) {
        return Ok(pages as u32);
    }
    Err(DeviceError(format!(
        "the KV cache would hold {} tokens, but it needs at least {PAGE_TOKENS} and the {} MiB of \
         free memory fit at most {}; change --kv-cache-tokens or free some memory",
        pages * PAGE_TOKENS as u64,
        available >> 20,
        pages_max * PAGE_TOKENS as u64,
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
        };
        assert_eq!(page_count(&config, 1 << 20, free_gib << 30).ok(), want);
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
