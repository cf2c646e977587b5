//! The worker's state in wire form.

use baton_core::{PAGE_TOKENS, SchedulerStats};
use baton_engine::StepLoop;
use baton_proto::v1;

pub(crate) fn load(stats: &SchedulerStats) -> v1::WorkerLoad {
    v1::WorkerLoad {
        requests_running: stats.running,
        requests_waiting: stats.waiting.requests,
        queued_tokens: stats.waiting.tokens,
        kv_pages_held: stats.pool.held,
        kv_pages_total: stats.pool.total(),
    }
}

pub(crate) fn describe(
    model: &str,
    step_loop: &StepLoop,
    group: Option<v1::GroupStatus>,
) -> v1::DescribeWorkerResponse {
    let (info, status) = (step_loop.info(), step_loop.status());
    let (config, pool) = (&info.scheduler, status.stats.pool);
    let recent_steps = step_loop.recent_launches().into_iter().map(|launch| v1::RecentStep {
        descriptor: Some(launch.descriptor.into()),
        num_tokens: launch.num_tokens,
        num_reqs: launch.num_rows,
        epoch: launch.at.epoch,
        step: launch.at.step,
    });
    v1::DescribeWorkerResponse {
        model: model.to_owned(),
        fingerprint: info.fingerprint(),
        numerics_class: info.numerics_class(),
        device: info.executor.device.clone(),
        batch_invariant: info.executor.batch_invariant,
        problem: status.problem.map(|problem| problem.to_string()).unwrap_or_default(),
        limits: Some(v1::WorkerLimits {
            max_model_len: config.max_model_len,
            max_num_seqs: config.max_num_seqs,
            max_num_batched_tokens: config.max_num_batched_tokens,
            max_queued_tokens: config.max_queued_tokens,
            prefix_caching: config.prefix_caching,
            reserve_kv: config.reserve_kv,
        }),
        load: Some(load(&status.stats)),
        pool: Some(v1::KvPool {
            page_tokens: PAGE_TOKENS as u32,
            total_pages: pool.total(),
            free_pages: pool.free,
            held_pages: pool.held,
            evictable_pages: pool.evictable,
        }),
        cache_groups: info.executor.groups.iter().map(Into::into).collect(),
        state_pages: info.executor.state_pages as u32,
        steps: status.steps.total(),
        preemptions: status.stats.preemptions,
        captured_descriptors: info.captured.iter().map(|&graph| graph.into()).collect(),
        recent_steps: recent_steps.collect(),
        group,
    }
}
