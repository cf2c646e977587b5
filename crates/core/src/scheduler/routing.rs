//! Reports each position's routed experts once, whether it is computed, cached or computed again.

use std::mem;

use super::DecodeFirstScheduler;
use super::sequence::Sequence;
use crate::cache::{KvPool, RouteCache};
use crate::{PAGE_TOKENS, RequestOutput, RoutingShape};

impl DecodeFirstScheduler {
    /// From now on, requests may ask for their routed experts.
    pub fn report_routing(&mut self, shape: RoutingShape) {
        self.pool.routes = RouteCache::new(shape.position_bytes(), self.pool.usage().total());
    }
}

impl Sequence {
    /// The first position whose experts it wants and lacks.
    fn first_unrouted(&self, routes: &RouteCache) -> Option<usize> {
        let from = self.request.routed_experts_from? as usize;
        Some(from + self.routed.unreported.len() / routes.position_bytes)
    }

    /// Cuts `reusable` positions to those that it can skip without missing their experts.
    pub(super) fn routed_prefix(&mut self, reusable: usize, routes: &RouteCache) -> usize {
        let Some(first) = self.first_unrouted(routes) else { return reusable };
        let is_missing = |&index: &usize| {
            let name = self.tables.block_name(&self.request.tokens, index);
            !name.is_some_and(|name| routes.has(&name))
        };
        let missing = (first / PAGE_TOKENS..reusable / PAGE_TOKENS).find(is_missing);
        missing.map_or(reusable, |index| index * PAGE_TOKENS)
    }

    /// Takes the experts of the positions that it has just got from the cache.
    pub(super) fn route_cached(&mut self, routes: &mut RouteCache) {
        self.routed.open_block.clear();
        while let Some(first) =
            self.first_unrouted(routes).filter(|&at| at < self.launched as usize)
        {
            let skipped = first % PAGE_TOKENS * routes.position_bytes;
            let name = self.tables.block_name(&self.request.tokens, first / PAGE_TOKENS);
            let block = name.and_then(|name| routes.read(&name));
            self.routed.unreported.extend(&block.expect("the hit was cut to these")[skipped..]);
        }
    }

    /// Takes in the experts of the `count` positions from `start`, whose tokens it has.
    pub(super) fn route_computed(&mut self, start: u32, count: u32, ids: &[u8], pool: &mut KvPool) {
        let Some(first) = self.first_unrouted(&pool.routes) else { return };
        let (start, width) = (start as usize, pool.routes.position_bytes);
        let ids = ids.get(..count as usize * width).expect("the executor must return the experts");
        let known = first.checked_sub(start).expect("no position is skipped");
        self.routed.unreported.extend(ids.get(known * width..).unwrap_or_default());

        let open = &mut self.routed.open_block;
        open.extend(ids);
        let blocks = open.chunks_exact(PAGE_TOKENS * width);
        let filled = open.len() - blocks.remainder().len();
        for (index, block) in (start / PAGE_TOKENS..).zip(blocks) {
            if let Some(name) = self.tables.block_name(&self.request.tokens, index) {
                pool.routes.insert(name, block);
            }
        }
        open.drain(..filled);
    }

    /// Adds what has not been reported to `output`.
    pub(super) fn report_routed(&mut self, output: &mut RequestOutput, routes: &RouteCache) {
        self.request.routed_experts_from = self.first_unrouted(routes).map(|first| first as u32);
        output.routed_experts = mem::take(&mut self.routed.unreported);
    }
}
