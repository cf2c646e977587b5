//! One version of a model, as the server's fronts see it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use baton_proto::inference::ModelConfig;
use baton_pt2::{Launch, Package};
use tokio::sync::oneshot;

use crate::batcher::Ticket;
use crate::binding::Binding;
use crate::check::check;
use crate::config::{self, Settings, TensorSpec};
use crate::instance::Instance;
use crate::layout::Version;
use crate::queue::{Outcome, Queue};
use crate::{Error, ErrorKind, Request, Response, Statistics, TensorMetadata};

/// One version of a model.
#[derive(Clone)]
pub struct Model {
    inner: Arc<Inner>,
    binding: Arc<Binding>,
}

/// Dropping it ends the instances.
struct Inner {
    version: u64,
    config: ModelConfig,
    settings: Arc<Settings>,
    inputs: Vec<TensorMetadata>,
    outputs: Vec<TensorMetadata>,
    queue: Arc<Queue>,
    package: Arc<Package>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.queue.close();
    }
}

/// A model whose instances are starting.
pub(crate) struct Loading {
    inner: Inner,
    instances: Vec<oneshot::Receiver<anyhow::Result<Binding>>>,
}

impl Loading {
    pub fn start(
        version: Version,
        libtorch: &Path,
        arguments: &[OsString],
    ) -> anyhow::Result<Self> {
        let Version { number, package, mut config, settings } = version;
        let package = Arc::new(Package::open(&package)?);
        let devices = config::place(&mut config, package.kind(), baton_pt2::gpu_count)?;
        let name = format!("{}/{number}", config.name);
        if package.parameters().is_empty() {
            tracing::warn!(
                model = name,
                "the package does not state its inputs; config.pbtxt is trusted"
            );
        }
        let metadata = |specs: &[TensorSpec]| specs.iter().map(|it| it.metadata.clone()).collect();
        let inner = Inner {
            version: number,
            config,
            inputs: metadata(&settings.inputs),
            outputs: metadata(&settings.outputs),
            queue: Arc::new(Queue::new(&settings, devices.len())),
            settings: Arc::new(settings),
            package,
        };
        let instances = devices.into_iter().enumerate().map(|(index, device)| {
            let (name, arguments, libtorch) = (name.clone(), arguments.to_vec(), libtorch.into());
            let launch =
                Launch { name, arguments, libtorch, device, threads: inner.settings.threads };
            let (settings, queue) = (inner.settings.clone(), inner.queue.clone());
            Instance { index, launch, package: Arc::downgrade(&inner.package), settings, queue }
                .spawn()
        });
        Ok(Self { instances: instances.collect::<Result<_, _>>()?, inner })
    }

    pub async fn ready(self) -> anyhow::Result<Model> {
        let mut bindings = Vec::new();
        for instance in self.instances {
            bindings.push(instance.await??);
        }
        let (inner, instances) = (Arc::new(self.inner), bindings.len());
        let (model, device) = (&inner.config.name, inner.package.kind().name());
        tracing::info!(model, version = inner.version, device, instances, "loaded a package");
        Ok(Model { inner, binding: Arc::new(bindings.swap_remove(0)) })
    }
}

impl Model {
    pub fn name(&self) -> &str {
        &self.inner.config.name
    }

    pub fn version(&self) -> u64 {
        self.inner.version
    }

    /// With its defaults filled in.
    pub fn config(&self) -> &ModelConfig {
        &self.inner.config
    }

    pub fn inputs(&self) -> &[TensorMetadata] {
        &self.inner.inputs
    }

    pub fn outputs(&self) -> &[TensorMetadata] {
        &self.inner.outputs
    }

    /// Whether some instance is running.
    pub fn is_ready(&self) -> bool {
        self.inner.queue.is_ready()
    }

    pub fn statistics(&self) -> Statistics {
        self.inner.queue.statistics()
    }

    pub(crate) fn close(&self) {
        self.inner.queue.close();
        self.inner.package.remove_files();
    }

    /// Checks and queues the request before it returns, so requests of a sequence run in the order
    /// of the calls. Dropping the future cancels the request, which ends its sequence.
    pub fn infer(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        let mut call = Call::begin(self.inner.clone());
        let queued = call.queue(&self.binding, request);
        async move { call.answer(queued?).await }
    }
}

/// A request from its arrival to its answer.
struct Call {
    model: Arc<Inner>,
    arrived: Instant,
    /// Set while the request is in the queue or runs.
    ticket: Option<Ticket>,
    has_succeeded: bool,
}

struct Queued {
    outcome: oneshot::Receiver<Outcome>,
    deadline: Option<Instant>,
    rows: usize,
    outputs: Vec<usize>,
}

impl Call {
    fn begin(model: Arc<Inner>) -> Self {
        model.queue.count(|it| it.pending_requests += 1);
        Self { model, arrived: Instant::now(), ticket: None, has_succeeded: false }
    }

    fn queue(&mut self, binding: &Binding, request: Request) -> Result<Queued, Error> {
        let settings = &self.model.settings;
        let timeout = settings.queue.timeout(request.timeout);
        let timeout = timeout.and_then(|timeout| self.arrived.checked_add(timeout));
        let deadline = request.deadline.into_iter().chain(timeout).min();
        let checked =
            check(settings, binding, request).map_err(|it| ErrorKind::Invalid.because(it))?;
        let (rows, outputs) = (checked.rows, checked.outputs.clone());
        let (reply, outcome) = oneshot::channel();
        self.ticket = Some(self.model.queue.add(checked, reply)?);
        Ok(Queued { outcome, deadline, rows, outputs })
    }

    async fn answer(mut self, queued: Queued) -> Result<Response, Error> {
        let Queued { mut outcome, deadline, rows, outputs } = queued;
        let in_time = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline.into(), &mut outcome).await.ok(),
            None => Some((&mut outcome).await),
        };
        let outcome = match in_time {
            Some(outcome) => outcome,
            None => {
                self.withdraw(
                    ErrorKind::DeadlineExceeded,
                    "the request's timeout expired in the queue",
                );
                outcome.await
            }
        };
        self.ticket = None;
        let share =
            outcome.map_err(|_| ErrorKind::Failed.because("the model's thread panicked"))??;
        let computed = share.timings.total();
        let queued = self.arrived.elapsed().saturating_sub(computed);
        self.has_succeeded = true;
        self.model.queue.count(|it| it.count_success(rows, queued, share.timings));
        let output =
            |index: usize| (self.model.outputs[index].name.clone(), share.outputs[index].clone());
        let outputs = outputs.into_iter().map(output).collect();
        Ok(Response { outputs, queued, computed, batch_size: share.batch_size })
    }

    fn withdraw(&mut self, kind: ErrorKind, message: &str) {
        if let Some(ticket) = self.ticket.take() {
            self.model.queue.withdraw(ticket, kind.because(message));
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.withdraw(ErrorKind::Unavailable, "it was cancelled");
        self.model.queue.count(|statistics| {
            statistics.pending_requests -= 1;
            if !self.has_succeeded {
                statistics.fail.add(self.arrived.elapsed());
            }
        });
    }
}
