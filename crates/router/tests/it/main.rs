//! The router's choices and the retry policy's verdicts.

mod handoff;
mod retry;
mod routing;

use baton_core::{CacheGroups, SchedulerConfig};
use baton_router::{Profile, Router, WorkerId};

const CONTEXT: u32 = 8192;

fn profile(index: usize) -> Profile {
    Profile {
        images: None,
        name: format!("10.0.0.{index}:8101"),
        model: "model".into(),
        fingerprint: "v1".into(),
        numerics_class: "v1/cpu".into(),
        limits: SchedulerConfig::new(64, 2048, CONTEXT),
        cache_groups: CacheGroups::default(),
    }
}

/// Each worker has its index attached.
fn router(workers: usize, salt: u64) -> (Router<usize>, Vec<WorkerId>) {
    let mut router = Router::new(salt);
    let ids = (0..workers).map(|index| router.add(profile(index), index)).collect();
    (router, ids)
}
