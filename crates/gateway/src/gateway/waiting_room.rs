//! Requests wait here while their model is paused, or gets a worker after scaling to zero.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::Gateway;
use crate::dispatcher::within;
use crate::fleet::{Fleet, RouterState};
use crate::jobs::Load;
use crate::metrics::ModelMetrics;
use crate::observation::Observation;
use crate::prepare::check_sizes;
use crate::{Error, ErrorKind, GenerateRequest, Generation, Prompt};

/// For all models together. One more request is refused at once.
pub const REQUESTS_MAX: usize = 1024;
const BYTES_MAX: usize = 256 << 20;
const FULL: Error = Error::WaitingRoomFull { requests: REQUESTS_MAX, mebibytes: BYTES_MAX >> 20 };

impl Gateway {
    /// How long a request for a known model with no worker waits for one.
    pub fn set_scale_from_zero_timeout(&self, timeout: Duration) {
        self.fleet.metrics.scale_from_zero_timeout.set(timeout.as_secs_f64());
        self.fleet.update(|state| state.scale_from_zero_timeout = timeout);
    }

    /// How long a request waits for a model that an admin has paused.
    pub fn set_max_pause_wait(&self, wait: Duration) {
        self.fleet.state().max_pause_wait = wait;
    }

    /// The names and aliases that have no card, and whose requests would wait for a worker.
    pub fn models_at_zero(&self) -> Vec<String> {
        let state = self.fleet.state();
        let mut names = if state.holds_requests() { state.catalog.names() } else { [].into() };
        for card in state.cards() {
            names.remove(card.name.as_str());
        }
        names.retain(|name| !state.takes_only_tensors(name));
        names.into_iter().map(str::to_owned).collect()
    }

    pub(super) async fn start_or_wait(
        &self,
        mut request: GenerateRequest,
        observation: &mut Observation,
    ) -> Result<Generation, Error> {
        check_sizes(&request)?;
        within(request.deadline, self.fetch_images(&mut request.prompt)).await?;
        // The rest of a batch has to run before the pause, on the weights that its first answer has.
        let (arrived, continues_batch, mut has_met_pause) =
            (Instant::now(), self.continues_batch(), false);
        loop {
            if has_met_pause || !continues_batch {
                self.await_resume(Visitor::of(&request), arrived).await?;
            }
            let changes = self.fleet.state().pause_changes;
            let met_pause = || {
                let state = self.fleet.state();
                state.pause_changes != changes || state.is_paused(request.model.as_deref())
            };
            match self.start_on_worker(&request, observation).await {
                // It is prepared afresh, since the weights may be others by then.
                Err(error) if error.kind() == ErrorKind::Unavailable && met_pause() => {
                    has_met_pause = true
                }
                // An update has taken the weights of the batch's first answer away.
                Err(Error::NoWorker | Error::VersionGone) if continues_batch && has_met_pause => {
                    return Err(Error::Aborted);
                }
                outcome => return outcome,
            }
        }
    }

    /// A request that waits counts against its tenant's limit.
    pub(crate) async fn await_resume(
        &self,
        visitor: Visitor<'_>,
        arrived: Instant,
    ) -> Result<(), Error> {
        if !self.fleet.state().is_paused(visitor.model) {
            return Ok(());
        }
        let _permit = self.limits.acquire(&self.tenant)?;
        let timeout = self.fleet.state().max_pause_wait.saturating_sub(arrived.elapsed());
        let wait = Wait { timeout, is_due: RouterState::is_paused, error: Error::Paused };
        self.waiting_room.wait(&self.fleet, visitor, wait).await
    }

    async fn start_on_worker(
        &self,
        request: &GenerateRequest,
        observation: &mut Observation,
    ) -> Result<Generation, Error> {
        let must_wait = || self.must_wait(request.model.as_deref());
        if !must_wait() {
            match self.start(request.clone(), observation).await {
                // The last worker has just begun to leave.
                Err(error) if error.kind() == ErrorKind::Unavailable && must_wait() => {}
                outcome => return outcome,
            }
        }
        self.await_worker(Visitor::of(request)).await?;
        self.start(request.clone(), observation).await
    }

    fn must_wait(&self, model: Option<&str>) -> bool {
        let state = self.fleet.state();
        state.holds_requests() && state.lacks_worker(model)
    }

    /// A request that waits counts against its tenant's limit.
    pub(crate) async fn await_worker(&self, visitor: Visitor<'_>) -> Result<(), Error> {
        if !self.must_wait(visitor.model) {
            return Ok(());
        }
        let _permit = self.limits.acquire(&self.tenant)?;
        let timeout = self.fleet.state().scale_from_zero_timeout;
        let wait = Wait { timeout, is_due: RouterState::lacks_worker, error: Error::NoWorker };
        self.waiting_room.wait(&self.fleet, visitor, wait).await
    }

    /// For a request that needs its model's tokenizer before it can go to [`Gateway::generate`].
    pub(crate) async fn await_tokenizer(&self, request: &mut GenerateRequest) -> Result<(), Error> {
        check_sizes(request)?;
        let waited = self.await_worker(Visitor::of(request)).await;
        waited.inspect_err(|error| self.observe(Arc::default(), request).refused(error))
    }
}

/// A request, as far as its wait depends on it.
pub struct Visitor<'a> {
    pub model: Option<&'a str>,
    pub bytes: usize,
    pub deadline: Option<Instant>,
}

impl<'a> Visitor<'a> {
    pub fn with_prompt(model: Option<&'a str>, prompt: &Prompt) -> Self {
        Self { model, bytes: Load::of_prompt(prompt).bytes(), deadline: None }
    }

    /// Its sizes have not been checked yet, since some limits are the model's.
    fn of(request: &'a GenerateRequest) -> Self {
        let ids = [&request.request_id, &request.fingerprint].into_iter().flatten();
        let bytes = Load::of_prompt(&request.prompt).bytes()
            + request.constraint.as_ref().map_or(0, |it| Load::of_constraint(it).bytes())
            + ids.chain(&request.stop).map(|text| size_of_val(text) + text.len()).sum::<usize>()
            + size_of_val(&request.resume_token_ids[..])
            + size_of_val(&request.sampling.logit_bias[..]);
        Self { model: request.model.as_deref(), bytes, deadline: request.deadline }
    }
}

/// A reason to wait.
struct Wait {
    /// Whether it still holds for a model.
    is_due: fn(&RouterState, Option<&str>) -> bool,
    timeout: Duration,
    /// For when the time is up.
    error: Error,
}

pub struct WaitingRoom {
    places: Semaphore,
    bytes: Semaphore,
}

impl Default for WaitingRoom {
    fn default() -> Self {
        Self { places: Semaphore::new(REQUESTS_MAX), bytes: Semaphore::new(BYTES_MAX) }
    }
}

impl WaitingRoom {
    /// Resolves once a worker would take the request. Dropping the future frees its place.
    async fn wait(&self, fleet: &Fleet, visitor: Visitor<'_>, wait: Wait) -> Result<(), Error> {
        let Wait { is_due, timeout, error } = wait;
        let model = fleet.state().any_model_name(visitor.model)?.to_owned();
        let _place = self.places.try_acquire().or(Err(FULL))?;
        let bytes = visitor.bytes.min(BYTES_MAX) as u32;
        let _bytes = self.bytes.try_acquire_many(bytes).or(Err(FULL))?;
        let _counted = Counted::new(fleet.metrics.models.get(&model));

        let served = fleet.wait_while(|state| is_due(state, Some(&model)));
        let held = async { tokio::time::timeout(timeout, served).await.or(Err(error)) };
        within(visitor.deadline, held).await
    }
}

struct Counted(Arc<ModelMetrics>);

impl Counted {
    fn new(model: Arc<ModelMetrics>) -> Self {
        model.awaiting_worker.inc();
        Self(model)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.awaiting_worker.dec();
    }
}
