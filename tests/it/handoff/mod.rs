//! Prefill and generation workers on the CPU.

mod exact;
mod faults;
mod refusals;
mod tap;

use baton_core::{Request, SampledToken};
use baton_proto::link::Terms;
use baton_tests::Server;
use baton_tests::groups::{Device, Direct};
use baton_tests::handoff::{Pools, SMALL_STEPS};
use baton_tests::models::tiny;

/// Of the tiny model on the CPU.
const PAGE_BYTES: u64 = 16 << 10;

async fn tiny_pools(flags: &str) -> Pools {
    Pools::new(Device::Cpu, tiny(), &format!("{SMALL_STEPS} {flags}")).await
}

/// Sends a request straight to a worker, and names a prefill worker as a gateway would.
async fn begin_via(generation: &Server, prefill: &str, request: &Request) -> Direct {
    let terms = Terms { prefill_worker: prefill.to_owned(), ..Terms::default() };
    Direct::begin_on(generation, request, terms).await
}

async fn run_via(generation: &Server, prefill: &str, request: &Request) -> Vec<SampledToken> {
    begin_via(generation, prefill, request).await.finish().await.0
}
