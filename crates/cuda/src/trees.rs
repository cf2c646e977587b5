//! Launches the two kernels that trees add to a step: one forks a layer's pages for side branches,
//! and the other keeps the accepted path.

use baton_core::{PAGE_TOKENS, TREE_NODES_MAX};

use crate::{
    driver::{Address, Kernel, Launch, Stream},
    error::Result,
    kernels::{Loader, Shape},
    pool::Pool,
    sampler::Picks,
    slots::Slots,
    step::Limits,
};

#[repr(C)]
struct ForkArgs {
    step: Address,
    page_tables: Address,
    pool: Address,
    table_pages: u32,
    first_page: u32,
}

pub struct Forks {
    kernel: Kernel,
    launch: Launch,
}

impl Forks {
    pub fn new(loader: Loader, shape: Shape) -> Result<Self> {
        let threads = 2 * PAGE_TOKENS * shape.padded_dim() / 8;
        let launch = Launch::new(loader.gpu.multiprocessors, threads);
        Ok(Self { kernel: loader.overlapping(shape.fork_kv())?, launch })
    }

    pub fn run(&self, stream: &Stream, slots: &Slots, pool: &Pool, layer: usize) -> Result<()> {
        let args = ForkArgs {
            step: slots.step.address(),
            page_tables: slots.page_tables.address(),
            pool: pool.layer(layer),
            table_pages: slots.table_pages,
            first_page: pool.first_fork_page(layer),
        };
        self.kernel.launch(stream, self.launch, &args)
    }
}

#[repr(C)]
struct AcceptArgs {
    step: Address,
    picks: Picks,
    slots: Address,
    page_tables: Address,
    pool: Address,
    table_pages: u32,
    layers: u32,
    pages: u32,
    vocab: u32,
}

pub struct Acceptor {
    kernel: Kernel,
    limits: Limits,
}

impl Acceptor {
    pub fn new(loader: Loader, shape: Shape, limits: Limits) -> Result<Self> {
        Ok(Self { kernel: loader.ordered(shape.accept())?, limits })
    }

    /// Follows the sampler, in a step of `rows` rows of which some are trees.
    pub fn run(
        &self,
        stream: &Stream,
        rows: usize,
        picks: Picks,
        slots: &Slots,
        pool: &Pool,
    ) -> Result<()> {
        let layers = if self.limits.branches { pool.layers } else { 1 };
        let args = AcceptArgs {
            step: slots.step.address(),
            picks,
            slots: slots.states.address(),
            page_tables: slots.page_tables.address(),
            pool: pool.layer(0),
            table_pages: slots.table_pages,
            layers: layers as u32,
            pages: pool.pages as u32,
            vocab: self.limits.vocab as u32,
        };
        self.kernel.launch(stream, Launch::new(rows * layers, TREE_NODES_MAX), &args)
    }
}
