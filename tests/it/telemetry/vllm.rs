//! The `vllm:*` series, as the tools around vLLM read them.

use std::pin::pin;

use baton_tests::handoff::Counts;
use baton_tests::http::{COMPLETIONS, sum_of};
use baton_tests::models::tiny;
use baton_tests::{Server, eventually, merged};
use futures::future::join_all;
use serde_json::json;

use super::prometheus::Prometheus;
use super::{Trio, long_prompt};

/// What the panels of vLLM's example dashboards ask about a model.
fn dashboard_queries() -> Vec<String> {
    let series = |name: &str| format!(r#"vllm:{name}{{model_name="tiny"}}"#);
    let rate = |name: &str| format!("rate({}[10m])", series(name));
    let mut queries = Vec::from(
        ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"].map(series),
    );
    let rates = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "iteration_tokens_total_count",
        "request_queue_time_seconds_sum",
        "request_prefill_time_seconds_sum",
        "request_decode_time_seconds_sum",
        "request_max_num_generation_tokens_sum",
    ];
    queries.extend(rates.map(rate));
    for histogram in [
        "e2e_request_latency_seconds",
        "time_to_first_token_seconds",
        "inter_token_latency_seconds",
        "request_time_per_output_token_seconds",
        "request_prompt_tokens",
        "request_generation_tokens",
    ] {
        let [buckets, sum, count] =
            ["bucket", "sum", "count"].map(|part| rate(&format!("{histogram}_{part}")));
        queries.push(format!("histogram_quantile(0.99, sum by (le) ({buckets}))"));
        queries.push(format!("{sum} / {count}"));
    }
    let (ended, prompts) = (rate("request_success_total"), rate("prompt_tokens_total"));
    queries.push(format!("sum by (finished_reason) ({ended})"));
    queries.push(format!("sum({prompts}) / sum({ended})"));
    queries
}

#[tokio::test]
async fn prometheus_answers_vllms_dashboards_under_load_and_counts_nothing_twice() {
    let trio = Trio::start(&[("BATON_MAX_NUM_SEQS", "2")]).await;
    let other = trio.cluster.gateway(0, "--remote-prefill-min-tokens 64").await;
    let other = Server::ready(other.process).await;
    let servers = [&trio.gateway, &other, &trio.prefill, &trio.generation];
    let prometheus = Prometheus::scraping(&servers.map(|server| server.http.address)).await;

    // Each round has eight prompts with two answers each, which is more than the slots.
    let round = async |number: u32| {
        let ask = async |index: u32| {
            let body = merged(long_prompt((8 * number + index) % 64), json!({"n": 2}));
            let reply = servers[index as usize % 2].http.call(COMPLETIONS, &body).await;
            assert_eq!(reply["usage"]["completion_tokens"], 40);
        };
        join_all((0..8).map(ask)).await;
    };
    let mut answered = pin!(async {
        for query in dashboard_queries() {
            prometheus.wait_for(&query, |value| value > 0.0).await;
        }
    });
    let (mut rounds, mut is_answered) = (0, false);
    while !is_answered {
        let mut load = pin!(round(rounds));
        tokio::select! {
            () = &mut load => {}
            () = &mut answered => (is_answered, ()) = (true, load.await),
        }
        rounds += 1;
    }

    let (prompts, answers) = (f64::from(8 * rounds), f64::from(16 * rounds));
    for (series, want) in [
        (r#"request_success_total{finished_reason="length"}"#, answers),
        ("request_success_total", answers),
        ("prompt_tokens_total", 100.0 * answers),
        ("generation_tokens_total", 20.0 * answers),
        ("time_to_first_token_seconds_count", answers),
        ("inter_token_latency_seconds_count", 19.0 * answers),
        ("request_queue_time_seconds_count", answers),
        (r#"request_prompt_tokens_bucket{le="50"}"#, 0.0),
        (r#"request_prompt_tokens_bucket{le="100"}"#, answers),
        ("request_params_max_tokens_sum", 20.0 * answers),
        ("request_params_n_count", prompts),
        ("request_params_n_sum", answers),
        ("request_max_num_generation_tokens_sum", 20.0 * prompts),
        ("num_requests_running", 0.0),
        ("num_requests_waiting", 0.0),
    ] {
        prometheus.wait_for(&format!("sum(vllm:{series})"), |value| value == want).await;
    }
    prometheus.wait_for("sum(vllm:prefix_cache_hits_total)", |value| value > 0.0).await;
    prometheus.wait_for("sum(baton_handoffs_total)", |value| value > 0.0).await;
}

#[tokio::test]
async fn a_request_on_a_prefill_worker_is_not_also_waiting_on_its_generation_worker() {
    let trio = Trio::start(&[]).await;
    let mut fresh_tokens = 8..;
    while Counts::of(&trio.generation).await.ok == 0 {
        trio.gateway.http.complete(&long_prompt(fresh_tokens.next().unwrap())).await;
    }
    trio.generation.wait_until_idle().await;
    trio.prefill.process.signal("STOP");
    let looked = async {
        eventually("the generation worker has the request", async || {
            let page = trio.generation.http.metrics().await;
            let waiting = ["baton_requests_waiting", "vllm:num_requests_waiting"];
            (waiting.map(|name| sum_of(&page, name)) == [Some(1.0), Some(0.0)]).then_some(())
        })
        .await;
        trio.prefill.process.signal("CONT");
    };
    let request = long_prompt(7);
    tokio::join!(trio.gateway.http.complete(&request), looked);
}

/// The Gateway API Inference Extension takes the first series of each of these gauges.
#[tokio::test]
async fn one_process_has_all_that_an_endpoint_picker_reads_whatever_its_models_name() {
    let server = Server::serve(tiny(), r#"--served-model-name a"b\c --kv-cache-tokens 1024"#).await;
    let page = server.http.metrics().await;
    let labels = r#"model_name="a\"b\\c",engine="0""#;
    let config = r#",block_size="16",num_gpu_blocks="64",enable_prefix_caching="True""#;
    for (name, more_labels, want) in [
        ("vllm:num_requests_waiting", "", 0.0),
        ("vllm:num_requests_running", "", 0.0),
        ("vllm:kv_cache_usage_perc", "", 0.0),
        ("vllm:cache_config_info", config, 1.0),
    ] {
        let series = format!("{name}{{{labels}{more_labels}}}");
        assert!(page.contains(&format!("# TYPE {name} gauge\n{series} ")), "{series}: {page}");
        assert_eq!(sum_of(&page, name), Some(want));
    }
    // Its parser refuses a page that has a metric twice.
    let mut types: Vec<_> = page.lines().filter(|line| line.starts_with("# TYPE ")).collect();
    types.sort();
    assert_eq!(types.windows(2).find(|pair| pair[0] == pair[1]), None);
}
