//! Writes metrics that have series for each model.

use std::fmt;
use std::sync::Arc;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;

use super::ModelMetrics;

type Labels<'a> = Vec<(&'static str, &'a str)>;

pub struct Page<'a, 'e> {
    encoder: &'a mut DescriptorEncoder<'e>,
    models: Vec<(&'a ModelMetrics, Labels<'a>)>,
}

impl<'a, 'e> Page<'a, 'e> {
    /// `labels` makes a model's labels of its name.
    pub fn new<'m: 'a>(
        encoder: &'a mut DescriptorEncoder<'e>,
        models: &'m [Arc<ModelMetrics>],
        labels: impl Fn(&'m str) -> Labels<'m>,
    ) -> Self {
        Self { encoder, models: models.iter().map(|it| (&**it, labels(&it.name))).collect() }
    }

    /// One series for each model. The encoder adds `_total` to the name of a counter.
    pub fn add<M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        of: fn(&ModelMetrics) -> &M,
    ) -> fmt::Result {
        let help = format!("{help}.");
        let mut family = self.encoder.encode_descriptor(name, &help, None, M::TYPE)?;
        for (model, labels) in &self.models {
            of(model).encode(family.encode_family(labels)?)?;
        }
        Ok(())
    }

    /// One series for each model and each value of a further `label`.
    pub fn add_by<M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        of: fn(&ModelMetrics) -> Vec<(&'static str, M)>,
    ) -> fmt::Result {
        let help = format!("{help}.");
        let mut family = self.encoder.encode_descriptor(name, &help, None, M::TYPE)?;
        for (model, labels) in &self.models {
            for (value, metric) in of(model) {
                metric.encode(family.encode_family(&(&labels[..], [(label, value)]))?)?;
            }
        }
        Ok(())
    }
}
