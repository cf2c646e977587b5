//! Reads new weights with the flags that the model was first read with.

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fmt, thread};

use anyhow::{Result, ensure};
use baton_core::Placement;
use baton_engine::{Abort, Broadcasts, DeviceError, TrainerGroup};
use baton_loader::Loader;
use baton_model::{Baseline, Tensors};
use baton_text::Tokenizer;
use baton_worker::{ImageSettings, NewWeights, Reloader, ServedTensors, WeightsSource};

use crate::card::card;
use crate::cli::ModelArgs;

pub struct ModelReloader {
    pub loader: Loader,
    pub source: ModelArgs,
    pub baseline: Baseline,
    pub first_folder: PathBuf,
}

impl ModelReloader {
    fn read(&self, source: &WeightsSource, placement: Placement) -> Result<NewWeights> {
        let (began, WeightsSource { folder, tensors }) = (Instant::now(), source);
        ensure!(folder.is_dir(), "{} is not a folder on the worker's machine", folder.display());
        let tensors = || {
            let tensors = tensors.clone().map_or_else(|| self.loader.tensors(folder), Ok);
            tracing::debug!(elapsed = ?began.elapsed(), "the new weights are read");
            tensors
        };
        let model = self.baseline.open(folder, tensors)?;
        tracing::debug!(elapsed = ?began.elapsed(), "the new weights are checked");
        let max_images = self.source.images.max_images();
        // It hashes the tower, so it comes before the check that no file has changed.
        let images =
            model.image_processor().map(|processor| ImageSettings { processor, max_images });
        let mut as_served = model.clone();
        // It means the same, and sessions know a tokenizer by its bytes.
        as_served.text.tokenizer = self.baseline.tokenizer().to_owned();
        let text_files = card(&self.source, &as_served).text_files;
        let (staged, tokenizer) = thread::scope(|scope| {
            // Gateways could not link to a worker with a tokenizer that they cannot build.
            let build = || Tokenizer::from_files(|name| text_files.get(name).map(Vec::as_slice));
            let tokenizer = scope.spawn(move || build().map(drop));
            (self.loader.stage_weights(&model, placement), tokenizer.join())
        });
        let (staged, of_model) = staged?;
        tokenizer.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let fingerprint = self.source.overrides.fingerprint(of_model);
        tracing::debug!(elapsed = ?began.elapsed(), "the new weights are staged");
        Ok(NewWeights { staged, fingerprint, text_files, images })
    }
}

impl Reloader for ModelReloader {
    fn first_folder(&self) -> &Path {
        &self.first_folder
    }

    fn stage(&self, source: &WeightsSource, placement: Placement) -> Result<NewWeights, String> {
        self.read(source, placement).map_err(|error| format!("{error:#}"))
    }

    fn check_can_join(&self) -> Result<(), String> {
        self.loader.check_can_join().map_err(|error| error.to_string())
    }

    fn join(
        &self,
        placement: Placement,
        group: &TrainerGroup,
        abort: &Abort,
    ) -> Result<Box<dyn Broadcasts>, DeviceError> {
        self.loader.join_trainer(placement, group, abort)
    }

    fn check_room(&self, bytes: usize) -> Result<(), String> {
        self.loader.check_room(bytes)
    }

    fn complete(&self, sent: Tensors, served: ServedTensors) -> Result<Tensors, String> {
        self.baseline.complete(&self.first_folder, sent, served)
    }
}

impl fmt::Debug for ModelReloader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ModelReloader").finish_non_exhaustive()
    }
}
