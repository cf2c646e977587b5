//! What an operator sees of a busy worker.

use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::{self, BatchMode};
use baton_sim::Setup;
use prometheus_client::encoding::text::encode;

use crate::harness::{Served, gated, request};

#[tokio::test]
async fn description_and_metrics_show_the_latest_step_while_the_next_one_blocks() {
    let mut setup = Setup::new(8);
    setup.scheduler.max_num_seqs = 1;
    let (engine, gate) = gated(&setup);
    let served = Served::new(engine).await;
    let mut link = served.link().await;
    link.submit(0, request(1, 20, 9));
    link.submit(1, request(2, 7, 9));
    link.verdict(1).await;
    (0..3).for_each(|_| gate.send(()).unwrap());
    served.wait_until(|worker| worker.steps == 3).await;

    let mut client = DebugClient::new(served.channel.clone());
    let worker = client.describe_worker(v1::DescribeWorkerRequest::default()).await.unwrap();
    let worker = worker.into_inner();
    let load = v1::WorkerLoad {
        requests_running: 1,
        requests_waiting: 1,
        queued_tokens: 7,
        kv_pages_held: 2,
        kv_pages_total: 8,
    };
    assert_eq!(worker.load, Some(load));
    assert_eq!((worker.pool.unwrap().free_pages, worker.limits.unwrap().max_model_len), (6, 128));
    let captured = worker.captured_descriptors.iter().map(|graph| graph.num_tokens);
    assert_eq!(captured.collect::<Vec<_>>(), [1, 16, 32, 48, 64]);
    let recent = worker.recent_steps.iter().map(|step| {
        let descriptor = step.descriptor.unwrap();
        (descriptor.mode(), descriptor.num_tokens, step.num_tokens)
    });
    let want = [(BatchMode::Mixed, 32, 20), (BatchMode::Uniform, 1, 1), (BatchMode::Uniform, 1, 1)];
    assert_eq!(recent.collect::<Vec<_>>(), want);

    let mut metrics = String::new();
    encode(&mut metrics, &served.registry).unwrap();
    // Every series has the name of the model, which is empty here.
    assert!(metrics.lines().all(|line| line.starts_with('#') || line.contains(r#"model_name="""#)));
    let metrics = metrics.replace(r#"{model_name=""}"#, "").replace(r#"model_name="","#, "");
    for line in [
        r#"vllm:num_requests_running{engine="0"} 1"#,
        r#"vllm:num_requests_waiting{engine="0"} 1"#,
        r#"vllm:kv_cache_usage_perc{engine="0"} 0.25"#,
    ] {
        assert!(metrics.lines().any(|got| got == line), "no {line} in {metrics}");
    }
    let (timed, samples): (Vec<_>, Vec<_>) = metrics
        .lines()
        .filter(|line| line.starts_with("baton_") && !line.starts_with("baton_kv_offload_"))
        .partition(|line| line.starts_with("baton_current_step_seconds "));
    assert_eq!(timed.len(), 1);
    let want = [
        "baton_worker_paused 0",
        "baton_weight_updates_total 0",
        "baton_requests_running 1",
        "baton_requests_waiting 1",
        "baton_requests_paused 0",
        "baton_queued_tokens 7",
        "baton_kv_cache_usage_ratio 0.25",
        "baton_worker_available 1",
        "baton_preemptions_total 0",
        "baton_yields_total 0",
        "baton_prefill_tokens_total 20",
        "baton_speculative_drafts_total 0",
        "baton_speculative_draft_tokens_total 0",
        "baton_speculative_accepted_tokens_total 0",
        "baton_speculative_draft_length 0",
        "baton_steps_total{mode=\"uniform\"} 2",
        "baton_steps_total{mode=\"mixed\"} 1",
        "baton_steps_total{mode=\"eager\"} 0",
    ];
    assert_eq!(samples, want);
}

#[tokio::test]
async fn only_the_latest_steps_are_remembered() {
    let served = Served::new(Setup::new(8).engine().unwrap()).await;
    let mut link = served.link().await;
    link.submit(0, request(1, 20, 100));
    link.answer(0).await;
    let worker = served.worker.describe();
    assert_eq!((worker.steps, worker.recent_steps.len()), (100, 64));
    assert!(worker.recent_steps.iter().all(|step| step.num_tokens == 1));
}
