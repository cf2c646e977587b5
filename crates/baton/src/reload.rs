//! Reads new weights with the flags that the model was first read with.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use baton_core::Placement;
use baton_loader::Loader;
use baton_model::Baseline;
use baton_worker::{ImageSettings, NewWeights, Reloader};

use crate::card::card;
use crate::cli::ModelArgs;

pub struct FolderReloader {
    pub loader: Loader,
    pub source: ModelArgs,
    pub baseline: Baseline,
    pub first_folder: PathBuf,
}

impl FolderReloader {
    fn read(&self, folder: &Path, placement: Placement) -> Result<NewWeights> {
        ensure!(folder.is_dir(), "{} is not a folder on the worker's machine", folder.display());
        let mut model = self.baseline.open(folder)?;
        let max_images = self.source.images.max_images();
        // It hashes the tower, so it comes before the check that no file has changed.
        let images =
            model.image_processor().map(|processor| ImageSettings { processor, max_images });
        let (staged, of_model) = self.loader.stage_weights(&model, placement)?;
        let fingerprint = self.source.overrides.fingerprint(of_model);
        // It means the same, and sessions know a tokenizer by its bytes.
        model.text.tokenizer = self.baseline.tokenizer().to_owned();
        let text_files = card(&self.source, &model).text_files;
        // Gateways could not link to a worker with a tokenizer that they cannot build.
        baton_text::Tokenizer::from_files(|name| text_files.get(name).map(Vec::as_slice))?;
        Ok(NewWeights { staged, fingerprint, text_files, images })
    }
}

impl Reloader for FolderReloader {
    fn first_folder(&self) -> &Path {
        &self.first_folder
    }

    fn stage(&self, folder: &Path, placement: Placement) -> Result<NewWeights, String> {
        self.read(folder, placement).map_err(|error| format!("{error:#}"))
    }
}

impl fmt::Debug for FolderReloader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FolderReloader").finish_non_exhaustive()
    }
}
