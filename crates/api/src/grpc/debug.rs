//! The calls of `baton.v1.Debug`, on a gateway.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use baton_cluster::members::{Member, Roster};
use baton_gateway::{
    Gateway, RepositoryStatus, RequestStatus, Sessions, WorkerState, WorkerStatus,
};
use baton_proto::link::PROTOCOL_VERSION;
use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::debug_server::Debug;
use baton_proto::v1::{self, MemberState};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::rpc::{Reply, given, status};

/// A worker starts its drain without waiting for a step.
const DRAIN_CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What a gateway knows of its cluster, beyond its own links.
#[derive(Clone)]
pub struct Cluster {
    /// Empty where there is no etcd.
    pub name: String,
    pub roster: watch::Receiver<Roster>,
}

pub struct DebugService {
    pub gateway: Gateway,
    pub sessions: Sessions,
    pub cluster: Cluster,
}

#[tonic::async_trait]
impl Debug for DebugService {
    async fn describe_cluster(
        &self,
        _: Request<v1::DescribeClusterRequest>,
    ) -> Reply<v1::DescribeClusterResponse> {
        let (linked, repositories) = (self.gateway.workers(), self.gateway.repositories());
        let roster = self.cluster.roster.borrow();
        Ok(Response::new(v1::DescribeClusterResponse {
            cluster: self.cluster.name.clone(),
            registry_problem: roster.problem.clone().unwrap_or_default(),
            workers: workers(&roster, linked, repositories),
        }))
    }

    async fn describe_worker(
        &self,
        call: Request<v1::DescribeWorkerRequest>,
    ) -> Reply<v1::DescribeWorkerResponse> {
        let worker = given(call.into_inner().worker);
        self.gateway.describe_worker(worker.as_deref()).await.map(Response::new).map_err(status)
    }

    async fn list_requests(
        &self,
        _: Request<v1::ListRequestsRequest>,
    ) -> Reply<v1::ListRequestsResponse> {
        let mut requests = self.gateway.requests();
        requests.sort_by_key(|request| Reverse(request.age));
        let requests = requests.into_iter().map(running_request).collect();
        Ok(Response::new(v1::ListRequestsResponse { requests }))
    }

    async fn cancel_request(
        &self,
        call: Request<v1::CancelRequestRequest>,
    ) -> Reply<v1::CancelRequestResponse> {
        let request_id = call.into_inner().request_id;
        if request_id.is_empty() {
            return Err(Status::invalid_argument("request_id is missing; ListRequests has them"));
        }
        match self.gateway.cancel(&request_id) {
            0 => Err(Status::not_found(
                "no request on this gateway has that request_id; it has ended, or came through \
                 another gateway",
            )),
            count => Ok(Response::new(v1::CancelRequestResponse { cancelled: count as u32 })),
        }
    }

    async fn drain_worker(
        &self,
        call: Request<v1::DrainWorkerRequest>,
    ) -> Reply<v1::DrainWorkerResponse> {
        // Unlike a description, a drain is not to fall on a worker that nobody named.
        let missing = || Status::invalid_argument("worker is missing; DescribeCluster has names");
        let worker = given(call.into_inner().worker).ok_or_else(missing)?;
        let mut client =
            DebugClient::new(self.gateway.worker_channel(Some(&worker)).map_err(status)?);
        let silent =
            |_| Status::unavailable(format!("the worker gave no answer in {DRAIN_CALL_TIMEOUT:?}"));
        let call = client.drain_worker(v1::DrainWorkerRequest::default());
        let reply = timeout(DRAIN_CALL_TIMEOUT, call).await.map_err(silent)??;
        Ok(Response::new(reply.into_inner()))
    }

    async fn describe_sessions(
        &self,
        _: Request<v1::DescribeSessionsRequest>,
    ) -> Reply<v1::DescribeSessionsResponse> {
        let store = self.sessions.store();
        let read = tokio::try_join!(store.used_bytes(), store.tenants());
        let (used_bytes, tenants) = read.map_err(|error| status(error.into()))?;
        let mut tenants = Vec::from_iter(tenants.into_iter().map(|(tenant, sessions)| {
            v1::TenantSessions { tenant, sessions: sessions.count, stored_bytes: sessions.bytes }
        }));
        tenants.sort_by_key(|tenant| Reverse(tenant.stored_bytes));
        let budget_bytes = store.budget();
        Ok(Response::new(v1::DescribeSessionsResponse { budget_bytes, used_bytes, tenants }))
    }

    async fn close_tenant_sessions(
        &self,
        call: Request<v1::CloseTenantSessionsRequest>,
    ) -> Reply<v1::CloseTenantSessionsResponse> {
        let missing = || Status::invalid_argument("tenant is missing; DescribeSessions has names");
        let tenant = given(call.into_inner().tenant).ok_or_else(missing)?;
        let closed = self.sessions.store().close_all_of(&tenant).await;
        let closed = closed.map_err(|error| status(error.into()))?;
        tracing::info!(?tenant, closed, "an admin has closed a tenant's sessions");
        Ok(Response::new(v1::CloseTenantSessionsResponse { closed }))
    }
}

/// Every worker that is registered or linked, by name. A link's word is the more recent.
fn workers(
    roster: &Roster,
    linked: Vec<WorkerStatus>,
    repositories: Vec<RepositoryStatus>,
) -> Vec<v1::ClusterWorker> {
    let mut workers: BTreeMap<_, _> =
        roster.members().map(|member| (member.id.clone(), unlinked(member))).collect();
    for link in linked {
        let record = workers.remove(&link.name);
        let worker = v1::ClusterWorker {
            name: link.name.clone(),
            state: if link.is_outdated { MemberState::Outdated } else { state(link.state) }.into(),
            model: link.model.name,
            fingerprint: link.model.fingerprint,
            numerics_class: link.numerics_class,
            max_model_len: link.model.max_model_len,
            protocol_version: PROTOCOL_VERSION,
            load: Some(link.load),
            gateway_requests: link.requests,
            ..record.unwrap_or_default()
        };
        workers.insert(link.name, worker);
    }
    for link in repositories {
        let worker = workers.entry(link.name.clone()).or_default();
        if worker.model.is_empty() {
            worker.set_state(state(link.state));
        }
        worker.name = link.name;
        worker.repository_models = link.models.into_iter().collect();
        worker.gateway_requests += link.requests;
    }
    workers.into_values().collect()
}

fn state(of_link: WorkerState) -> MemberState {
    match of_link {
        WorkerState::Ready => MemberState::Ready,
        WorkerState::Draining => MemberState::Draining,
        WorkerState::Stalled => MemberState::Stalled,
        WorkerState::Finishing | WorkerState::Paused => MemberState::Paused,
    }
}

fn unlinked(member: &Member) -> v1::ClusterWorker {
    let state = match member {
        _ if member.protocol_version != PROTOCOL_VERSION => MemberState::Incompatible,
        Member { draining: true, .. } => MemberState::Draining,
        _ => MemberState::Unreachable,
    };
    v1::ClusterWorker {
        name: member.id.clone(),
        state: state.into(),
        registered: true,
        role: member.role.as_str().to_owned(),
        model: member.model.clone(),
        fingerprint: member.fingerprint.clone(),
        numerics_class: member.numerics_class.clone(),
        max_model_len: member.limits.max_model_len,
        protocol_version: member.protocol_version,
        load: None,
        gateway_requests: 0,
        repository_models: member.repository.clone(),
    }
}

fn running_request(request: RequestStatus) -> v1::RunningRequest {
    v1::RunningRequest {
        request_id: request.request_id,
        model: request.model,
        worker: request.worker,
        prompt_tokens: request.prompt_tokens,
        completion_tokens: request.completion_tokens,
        failovers: request.failovers,
        age_millis: request.age.as_millis() as u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_without_a_link_shows_why() {
        let member = |id: &str, protocol_version, draining| Member {
            id: id.into(),
            protocol_version,
            draining,
            ..Member::default()
        };
        let roster = Roster::from_iter([
            member("a", PROTOCOL_VERSION, false),
            member("b", PROTOCOL_VERSION, true),
            member("c", PROTOCOL_VERSION + 1, false),
        ]);
        let states: Vec<_> =
            workers(&roster, Vec::new(), Vec::new()).iter().map(|w| w.state()).collect();
        let want = [MemberState::Unreachable, MemberState::Draining, MemberState::Incompatible];
        assert_eq!(states, want);
    }
}
