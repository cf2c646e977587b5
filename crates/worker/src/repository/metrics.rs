//! The metrics of a repository's models, read from their statistics at each scrape.

use std::fmt;
use std::sync::Weak;

use baton_repository::{Model, Repository, Statistics};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

#[derive(Debug)]
pub struct Metrics(pub Weak<Repository>);

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let Some(repository) = self.0.upgrade() else { return Ok(()) };
        let models = repository.models().iter().map(|model| (model, model.statistics())).collect();
        let mut page = Page { encoder, models };
        let gauge = |value: usize| ConstGauge::new(value as i64);

        let help = "1 while a process of the model runs.";
        page.add("baton_repository_ready", help, |model, _| gauge(model.is_ready().into()))?;
        let help = "Requests that wait or run.";
        page.add("baton_repository_requests_pending", help, |_, it| gauge(it.pending_requests))?;
        let help = "Sequences that have begun and not ended.";
        page.add("baton_repository_sequences", help, |_, it| gauge(it.live_sequences))?;
        let help = "Batches that have run.";
        page.add("baton_repository_batches", help, |_, it| ConstCounter::new(it.execution_count))?;
        let help = "Rows of the batches that have run.";
        page.add("baton_repository_rows", help, |_, it| ConstCounter::new(it.inference_count))?;
        let help = "Time that the package took for those batches.";
        page.add("baton_repository_compute_seconds", help, |_, it| {
            let times = it.batches.values().map(|batches| batches.infer.total.as_secs_f64());
            ConstCounter::new(times.fold(0.0, |sum, time| sum + time))
        })?;
        let help = "Times that a process of the model ended unasked.";
        page.add("baton_repository_crashes", help, |_, it| ConstCounter::new(it.crashes))
    }
}

struct Page<'a, 'e> {
    encoder: DescriptorEncoder<'e>,
    models: Vec<(&'a Model, Statistics)>,
}

impl Page<'_, '_> {
    /// One series for each version of each model.
    fn add<M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        of: impl Fn(&Model, &Statistics) -> M,
    ) -> fmt::Result {
        let mut family = self.encoder.encode_descriptor(name, help, None, M::TYPE)?;
        self.models.iter().try_for_each(|(model, statistics)| {
            let version = model.version().to_string();
            let labels = [("model_name", model.name()), ("version", &version)];
            of(model, statistics).encode(family.encode_family(&labels)?)
        })
    }
}
