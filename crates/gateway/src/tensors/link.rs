//! Follows one worker's repository, and keeps it in the fleet for as long as it reports.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use baton_net::Channel;
use baton_proto::inference::{ModelStatisticsRequest, ModelStatisticsResponse};
use baton_proto::v1;
use baton_proto::v1::repository_client::RepositoryClient;
use baton_proto::v1::repository_server::Repository;
use baton_router::{SILENCE_MAX, WATCHDOG_TICK, Watchdog};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tonic::{Request, Response, Status};

use crate::LinkError;
use crate::fleet::Fleet;
use crate::link::{Reports, RepositoryLink, RepositoryService};

/// How long the last responses of a worker that has stopped may take to arrive.
const LAST_RESPONSES_WAIT: Duration = Duration::from_secs(1);

/// Tells this link from the same worker's link for its language model.
pub fn link_name(worker: &str) -> String {
    format!("{worker}/repository")
}

pub async fn run_remote(worker: &str, channel: Channel, fleet: &Fleet) -> LinkError {
    // An output is as large as the model makes it.
    let client = RepositoryClient::new(channel.clone()).max_decoding_message_size(usize::MAX);
    run(worker, Arc::new(Remote(client)), Some(channel), fleet).await
}

/// Keeps the repository in the fleet until its reports end, then fails the calls under way.
pub async fn run(
    worker: &str,
    service: Arc<RepositoryService>,
    channel: Option<Channel>,
    fleet: &Fleet,
) -> LinkError {
    let is_remote = channel.is_some();
    let watch = async {
        service.watch(Request::new(v1::WatchRepositoryRequest {})).await.map(Response::into_inner)
    };
    let mut reports = stream::once(watch).try_flatten().boxed();
    let mut first = match next_report(&mut reports, is_remote).await {
        Ok(report) => report,
        Err(error) => return error,
    };
    if is_remote {
        tracing::info!(worker, "linked to a worker's repository");
    }
    let link = Arc::new(RepositoryLink::new(worker, service.clone(), channel, &mut first));
    fleet.report_repository(&link, first);
    fleet.tried(&link_name(worker));
    let Err::<Infallible, _>(error) = async {
        loop {
            fleet.report_repository(&link, next_report(&mut reports, is_remote).await?);
        }
    }
    .await;
    fleet.update(|state| state.repositories.remove(worker));
    if matches!(error, LinkError::Closed) {
        sleep(LAST_RESPONSES_WAIT).await;
    }
    link.end(&error);
    error
}

/// Silence means nothing from a worker in this process, which freezes only with the gateway.
async fn next_report(
    reports: &mut BoxStream<'_, Result<v1::RepositoryReport, Status>>,
    is_remote: bool,
) -> Result<v1::RepositoryReport, LinkError> {
    let (mut watchdog, mut ticks) = (Watchdog::default(), interval(WATCHDOG_TICK));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            report = reports.try_next() => return report?.ok_or(LinkError::Closed),
            _ = ticks.tick(), if is_remote => if watchdog.tick() {
                return Err(LinkError::Silent(SILENCE_MAX));
            },
        }
    }
}

struct Remote(RepositoryClient<Channel>);

#[tonic::async_trait]
impl Repository for Remote {
    type WatchStream = Reports;

    async fn watch(
        &self,
        call: Request<v1::WatchRepositoryRequest>,
    ) -> Result<Response<Reports>, Status> {
        Ok(self.0.clone().watch(call).await?.map(StreamExt::boxed))
    }

    async fn infer(
        &self,
        call: Request<v1::TensorRequest>,
    ) -> Result<Response<v1::TensorResponse>, Status> {
        self.0.clone().infer(call).await
    }

    async fn statistics(
        &self,
        call: Request<ModelStatisticsRequest>,
    ) -> Result<Response<ModelStatisticsResponse>, Status> {
        self.0.clone().statistics(call).await
    }
}
