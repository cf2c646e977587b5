//! All that one worker process serves.

use std::future::pending;

use baton_proto::link::MESSAGE_BYTES_MAX;
use baton_proto::v1::admin_server::AdminServer;
use baton_proto::v1::debug_server::DebugServer;
use tonic::service::Routes;

use crate::{RepositoryWorker, Worker};

/// A language model, a model repository, or both.
#[derive(Clone, Default)]
pub struct WorkerProcess {
    pub model: Option<Worker>,
    pub repository: Option<RepositoryWorker>,
}

impl From<Worker> for WorkerProcess {
    fn from(worker: Worker) -> Self {
        Self { model: Some(worker), repository: None }
    }
}

impl WorkerProcess {
    /// What it offers to gateways, and to the other ranks of its group.
    pub fn services(&self) -> Routes {
        let mut routes = Routes::builder();
        routes.add_service(DebugServer::new(self.clone()));
        if let Some(worker) = &self.model {
            routes.add_service(worker.link_service());
            routes.add_service(
                AdminServer::new(worker.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX),
            );
            routes.add_service(worker.group_service());
            routes.add_service(worker.hand_off_service());
        }
        if let Some(repository) = &self.repository {
            routes.add_service(repository.service());
        }
        routes.routes()
    }

    pub fn start_drain(&self) {
        self.model.iter().for_each(Worker::start_drain);
        self.repository.iter().for_each(RepositoryWorker::start_drain);
    }

    pub fn is_draining(&self) -> bool {
        self.model.iter().any(Worker::is_draining)
            || self.repository.iter().any(RepositoryWorker::is_draining)
    }

    /// Resolves once a drain has begun.
    pub async fn draining(&self) {
        match (&self.model, &self.repository) {
            (Some(worker), _) => worker.draining().await,
            (None, Some(repository)) => repository.draining().await,
            (None, None) => pending().await,
        }
    }

    /// Resolves with the cause when the language model's step loop dies.
    pub async fn failed(&self) -> String {
        match &self.model {
            Some(worker) => worker.failed().await,
            None => pending().await,
        }
    }
}
