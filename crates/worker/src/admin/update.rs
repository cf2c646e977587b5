//! Replaces a worker's weights.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use baton_core::Placement;
use baton_engine::{DeviceError, MemoryPart};
use baton_model::Tensors;
use baton_proto::v1::{self, update_step::Kind};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::pause::Transition;
use super::{NewWeights, Phase, Reloader, WeightsSource};
use crate::images::Images;
use crate::{ModelCard, Worker};

/// How long a rank waits for the others to have the new weights too.
const REGROUP_TIME_MAX: Duration = Duration::from_secs(60);

/// What goes with the weights that a worker has now.
pub(crate) struct Served {
    /// Tensors from a trainer stay in memory, since no folder has them.
    pub source: WeightsSource,
    pub text_files: v1::GetTextFilesResponse,
    pub images: Option<Arc<Images>>,
}

impl Served {
    pub fn first(card: &ModelCard, fingerprint: String) -> Self {
        Self {
            source: card.reloader.as_ref().map(|it| it.first_folder().into()).unwrap_or_default(),
            text_files: v1::GetTextFilesResponse { files: card.text_files.clone(), fingerprint },
            images: card.images.clone().map(|settings| Arc::new(Images::new(settings))),
        }
    }

    /// The fingerprint does not cover a vision tower, which the processor's settings name.
    pub(super) fn has_weights_of(&self, new: &NewWeights) -> bool {
        let processor = self.images.as_ref().map(|images| images.to_wire().processor);
        self.text_files.fingerprint == new.fingerprint
            && processor == new.images.as_ref().map(|images| images.processor.to_json())
    }

    fn tensors(&self, reloader: &dyn Reloader, placement: Placement) -> Result<Tensors, String> {
        if let Some(tensors) = &self.source.tensors {
            return Ok(tensors.clone());
        }
        let folder = &self.source.folder;
        let lost = |why: String| {
            format!(
                "only some tensors were sent, and {} no longer has the others ({why}); send all",
                folder.display()
            )
        };
        let tensors = Tensors::copy(folder, |bytes| reloader.check_room(bytes));
        let tensors = tensors.map_err(|why| lost(why.to_string()))?;
        let source = WeightsSource { folder: folder.clone(), tensors: Some(tensors.clone()) };
        match self.has_weights_of(&reloader.stage(&source, placement).map_err(lost)?) {
            true => Ok(tensors),
            false => Err(lost("it has other weights".into())),
        }
    }
}

async fn blocking<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Status> {
    let read = spawn_blocking(read).await;
    let read = read.map_err(|_| Status::internal("reading the weights has panicked"))?;
    read.map_err(Status::invalid_argument)
}

type Progress = mpsc::Sender<Result<v1::UpdateProgress, Status>>;

impl Worker {
    pub(crate) fn served(&self) -> Arc<Served> {
        self.control.served.borrow().clone()
    }

    /// Resolves when the weights are others than at the time of this call.
    pub fn weights_change(&self) -> impl Future<Output = ()> + use<> {
        let mut served = self.control.served.subscribe();
        async move {
            if served.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// `LinkHello.weights_update` and `first_fingerprint`.
    pub(crate) fn latest_update(&self) -> (Option<v1::LinkWeightsUpdate>, String) {
        let update = self.control.latest_update.borrow().clone();
        let first = update.as_ref().map(|_| self.control.first_fingerprint.clone());
        (update, first.unwrap_or_default())
    }

    /// During another call it does nothing, since that may be the very update.
    pub(super) fn note_missed(&self, update: v1::LinkWeightsUpdate) {
        self.control.mode.send_if_modified(|mode| {
            let known = self.control.latest_update.borrow().as_ref().map_or(0, |it| it.version);
            let is_news = mode.phase.is_none() && update.version > known;
            if is_news {
                tracing::warn!(
                    "this worker has missed an update of its model's weights, and gets no new \
                     request until an admin repeats it"
                );
                self.control.latest_update.send_replace(Some(update));
                mode.era += 1;
            }
            is_news
        });
    }

    pub(super) fn reloader(&self) -> Result<Arc<dyn Reloader>, Status> {
        let info = self.step_loop.info();
        self.card.reloader.clone().filter(|_| info.is_reloadable).ok_or_else(|| {
            Status::unimplemented(
                "only a decoder can take new weights or sleep, not an encoder such as BERT; \
                 restart the worker instead",
            )
        })
    }

    pub(super) async fn stage(&self, source: WeightsSource) -> Result<NewWeights, Status> {
        let (reloader, placement) = (self.reloader()?, self.placement());
        let new = blocking(move || reloader.stage(&source, placement)).await?;
        let checked = self.on_step_thread(|engine| Ok(engine.check_weights(new.staged))).await?;
        let staged = checked.map_err(|DeviceError(why)| Status::invalid_argument(why))?;
        Ok(NewWeights { staged, ..new })
    }

    /// With the small files that the worker started on, since a trainer sends none.
    async fn transferred(&self) -> Result<WeightsSource, Status> {
        let (sent, reloader) = (self.received()?, self.reloader()?);
        let (served, placement) = (self.served(), self.placement());
        blocking(move || {
            let tensors = reloader.complete(sent, &|| served.tensors(&*reloader, placement))?;
            Ok(WeightsSource { folder: reloader.first_folder().into(), tensors: Some(tensors) })
        })
        .await
    }

    /// Serves one call of `UpdateWeights`, and returns its last answer.
    pub(super) async fn update(
        &self,
        mut steps: Streaming<v1::UpdateStep>,
        progress: &Progress,
    ) -> Result<v1::UpdateProgress, Status> {
        let _turn = self.admin_turn()?;
        let mut next = async || {
            let step = steps.message().await?.and_then(|step| step.kind);
            step.ok_or_else(|| Status::cancelled("the update was called off"))
        };
        let disorder = || Status::invalid_argument("an update stages, finishes and then commits");
        let prepare = async {
            let Kind::Stage(stage) = next().await? else { return Err(disorder()) };
            if !stage.abort_requests {
                self.check_can_finish()?;
            }
            let source = match stage.from_trainer {
                true => self.transferred().await?,
                false => Path::new(&stage.model_path).into(),
            };
            let new = self.stage(source.clone()).await?;
            // It may be refused, so it comes before any worker ends a request or changes over.
            self.wake_part(MemoryPart::Weights).await?;
            let done = v1::UpdateProgress { fingerprint: new.fingerprint.clone() };
            progress.send(Ok(done.clone())).await.ok();

            let Kind::Finish(_) = next().await? else { return Err(disorder()) };
            let transition = self.finish_requests(stage.abort_requests).await;
            progress.send(Ok(done.clone())).await.ok();

            let Kind::Commit(commit) = next().await? else { return Err(disorder()) };
            Ok((transition, source, new, commit, done))
        };
        let (transition, source, new, commit, done) = tokio::select! {
            biased;
            prepared = prepare => prepared?,
            () = progress.closed() => return Err(Status::cancelled("the gateway has gone")),
        };
        self.commit(transition, source, new, commit).await.map(|()| done)
    }

    /// Once it has begun it ends, whatever becomes of the call.
    async fn commit(
        &self,
        transition: Transition<'_>,
        source: WeightsSource,
        NewWeights { staged, fingerprint, text_files, images }: NewWeights,
        v1::UpdateCommit { version, keep_paused }: v1::UpdateCommit,
    ) -> Result<(), Status> {
        transition.close().await;
        self.control.mode.send_modify(|mode| {
            (mode.phase, mode.era) = (Some(Phase::Switching), mode.era + 1);
        });
        let (rest, name) = (self.rest().await?, fingerprint.clone());
        self.on_step_thread(|engine| engine.update_weights(staged, name)).await?;
        if source.tensors.is_some() {
            tracing::info!(fingerprint, "a trainer has replaced the weights");
            self.end_transfer();
        } else {
            tracing::info!(folder = ?source.folder, fingerprint, "an admin has replaced the weights");
        }
        let image_processor = images.iter().map(|it| it.processor.to_json()).collect();
        let update =
            v1::LinkWeightsUpdate { version, fingerprint: fingerprint.clone(), image_processor };
        self.control.latest_update.send_replace(Some(update));
        self.control.served.send_replace(Arc::new(Served {
            source,
            text_files: v1::GetTextFilesResponse { files: text_files, fingerprint },
            images: images.map(|settings| Arc::new(Images::new(settings))),
        }));
        self.control.mode.send_modify(|mode| {
            mode.updates += 1;
            mode.note_weights_loaded();
        });
        if keep_paused {
            self.set_paused(true);
        }
        drop(rest);
        timeout(REGROUP_TIME_MAX, self.regroup("it has new weights")).await.map_err(|_| {
            Status::unavailable("it has the new weights, but its group has not formed again")
        })
    }
}
