//! The real binary on a real GPU. `cargo xtask gpu-test` packs these tests.

mod adapters;
mod groups;
mod handoff;
mod images;
mod pooling;
mod serving;
mod shards;
mod speculation;
mod states;
mod tiers;
mod weights;
