//! What a client cannot see, from a server's Prometheus metrics: drafts and hand-offs.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Client;
use serde::{Deserialize, Serialize};

use crate::{Server, http};

const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// The `/metrics` of a worker, of `baton serve` or of vLLM.
pub struct MetricsPage {
    client: Client,
    url: String,
}

/// The samples of a page at one moment.
pub struct Snapshot(String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// One for each request in each step that had drafts for it.
    pub drafts: f64,
    pub draft_tokens: f64,
    pub accepted_tokens: f64,
    pub hand_offs: f64,
    pub fallbacks: f64,
    pub hand_off_bytes: f64,
    /// In which pages were on their way.
    pub hand_off_seconds: f64,
}

impl MetricsPage {
    /// The server's URL may end in `/metrics` or not.
    pub fn new(server: &Server) -> Result<Self> {
        let (client, url) = http::client(server)?;
        Ok(Self { client, url: format!("{}/metrics", url.trim_end_matches("/metrics")) })
    }

    pub async fn read(&self) -> Result<Snapshot> {
        let request = self.client.get(&self.url).timeout(READ_TIMEOUT);
        let body = async { http::body(http::call(request).await?).await };
        let body = body.await.with_context(|| format!("cannot read {}", self.url))?;
        Ok(Snapshot(String::from_utf8_lossy(&body).into_owned()))
    }
}

impl Snapshot {
    /// The sum of the samples of the metric `name` that have `label`, which may be empty.
    fn sum(&self, name: &str, label: &str) -> f64 {
        let lines = self.0.lines().filter(|line| line.starts_with(name) && line.contains(label));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }

    pub fn since(&self, before: &Self) -> Counters {
        let rise_with = |name: &str, label| self.sum(name, label) - before.sum(name, label);
        let rise = |name: &str| rise_with(name, "");
        let speculative = |name| rise(&format!("vllm:spec_decode_num_{name}_total"));
        Counters {
            drafts: speculative("drafts"),
            draft_tokens: speculative("draft_tokens"),
            accepted_tokens: speculative("accepted_tokens"),
            hand_offs: rise("baton_handoffs_total"),
            fallbacks: rise_with("baton_handoffs_total", r#"outcome="fallback""#),
            hand_off_bytes: rise("baton_handoff_bytes_total"),
            hand_off_seconds: rise("baton_handoff_transfer_seconds_total"),
        }
    }
}

impl Counters {
    /// A sentence on speculation and one on hand-offs, if there were any.
    pub fn summary(&self) -> impl Iterator<Item = String> {
        let Self { drafts, draft_tokens, accepted_tokens, hand_offs, fallbacks, .. } = *self;
        let speculation = (drafts > 0.0).then(|| {
            format!(
                "{drafts} drafts: {:.1}% of their tokens accepted, {:.2} tokens a step",
                100.0 * accepted_tokens / draft_tokens,
                1.0 + accepted_tokens / drafts
            )
        });
        let gigabytes = self.hand_off_bytes / 1e9;
        let hand_off = (hand_offs > 0.0).then(|| {
            format!(
                "{hand_offs} hand-offs, of which {fallbacks} fell back: {:.3} GB each, at {:.2} GB/s",
                gigabytes / hand_offs,
                gigabytes / self.hand_off_seconds.max(f64::MIN_POSITIVE)
            )
        });
        speculation.into_iter().chain(hand_off)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_rise_under_batons_names_and_vllms() {
        let check = |before: &str, after: &str, want: &[&str]| {
            let counters = Snapshot(after.into()).since(&Snapshot(before.into()));
            assert_eq!(counters.summary().collect::<Vec<_>>(), want);
        };
        check("", "vllm:spec_decode_num_drafts_total 0", &[]);
        check(
            "vllm:spec_decode_num_drafts_total{model_name=\"a b\"} 5.0",
            "# HELP vllm:spec_decode_num_drafts_total 7\n\
             vllm:spec_decode_num_drafts_total{model_name=\"a b\"} 15.0\n\
             vllm:spec_decode_num_draft_tokens_total{model_name=\"a b\"} 40.0\n\
             vllm:spec_decode_num_accepted_tokens_total{model_name=\"a b\"} 25.0",
            &["10 drafts: 62.5% of their tokens accepted, 3.50 tokens a step"],
        );
        check(
            "baton_handoffs_total{outcome=\"ok\"} 1",
            "baton_handoffs_total{outcome=\"ok\"} 4\n\
             baton_handoffs_total{model_name=\"a\",outcome=\"fallback\"} 1\n\
             baton_handoff_bytes_total{transport=\"grpc\"} 2000000000\n\
             baton_handoff_transfer_seconds_total{transport=\"grpc\"} 0.5",
            &["4 hand-offs, of which 1 fell back: 0.500 GB each, at 4.00 GB/s"],
        );
    }
}
