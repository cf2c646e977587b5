//! Triton's statistics, as sums over the workers.

use std::collections::BTreeMap;

use baton_proto::inference::{
    InferBatchStatistics, InferStatistics, ModelStatistics, ModelStatisticsRequest,
    StatisticDuration,
};
use futures::future::join_all;

use crate::{Error, Gateway};

impl Gateway {
    /// One entry for each version that is asked for; without a `name`, of every model. A worker
    /// that is lost meanwhile is left out.
    pub async fn tensor_statistics(
        &self,
        name: Option<&str>,
        version: Option<u64>,
    ) -> Result<Vec<ModelStatistics>, Error> {
        name.map(|name| self.fleet.state().tensor_model(name, version)).transpose()?;
        let request = ModelStatisticsRequest {
            name: name.unwrap_or_default().into(),
            version: version.map(|version| version.to_string()).unwrap_or_default(),
        };
        let links = Vec::from_iter(self.fleet.state().repositories.links().cloned());
        let replies = join_all(links.iter().map(|link| link.statistics(request.clone()))).await;
        let mut sums = BTreeMap::new();
        for one in replies.into_iter().flatten().flat_map(|reply| reply.model_stats) {
            let key = (one.name.clone(), one.version.parse::<u64>().ok());
            sums.entry(key).and_modify(|sum| add(sum, &one)).or_insert(one);
        }
        Ok(sums.into_values().collect())
    }
}

fn add(sum: &mut ModelStatistics, more: &ModelStatistics) {
    sum.last_inference = sum.last_inference.max(more.last_inference);
    sum.inference_count += more.inference_count;
    sum.execution_count += more.execution_count;
    let (a, b) =
        (sum.inference_stats.unwrap_or_default(), more.inference_stats.unwrap_or_default());
    sum.inference_stats = Some(InferStatistics {
        success: plus(a.success, b.success),
        fail: plus(a.fail, b.fail),
        queue: plus(a.queue, b.queue),
        compute_input: plus(a.compute_input, b.compute_input),
        compute_infer: plus(a.compute_infer, b.compute_infer),
        compute_output: plus(a.compute_output, b.compute_output),
        ..a
    });
    for &b in &more.batch_stats {
        match sum.batch_stats.binary_search_by_key(&b.batch_size, |it| it.batch_size) {
            Ok(at) => {
                let a = sum.batch_stats[at];
                sum.batch_stats[at] = InferBatchStatistics {
                    compute_input: plus(a.compute_input, b.compute_input),
                    compute_infer: plus(a.compute_infer, b.compute_infer),
                    compute_output: plus(a.compute_output, b.compute_output),
                    ..a
                };
            }
            Err(at) => sum.batch_stats.insert(at, b),
        }
    }
}

fn plus(a: Option<StatisticDuration>, b: Option<StatisticDuration>) -> Option<StatisticDuration> {
    let (a, b) = (a.unwrap_or_default(), b.unwrap_or_default());
    Some(StatisticDuration { count: a.count + b.count, ns: a.ns.wrapping_add(b.ns) })
}
