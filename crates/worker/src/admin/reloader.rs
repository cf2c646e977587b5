//! What a worker needs of the process that loaded its model, in order to get other weights.

use std::collections::HashMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use baton_core::Placement;
use baton_engine::{Abort, Broadcasts, DeviceError, StagedWeights, TrainerGroup};
use baton_model::Tensors;

use crate::ImageSettings;

/// Reads other weights for a worker's model.
pub trait Reloader: Debug + Send + Sync {
    /// The folder that the model was first read from.
    fn first_folder(&self) -> &Path;

    /// It blocks, and changes nothing. The error says what is wrong with the source.
    fn stage(&self, source: &WeightsSource, placement: Placement) -> Result<NewWeights, String>;

    /// Fails if the worker can have no trainer.
    fn check_can_join(&self) -> Result<(), String>;

    /// Blocks until all of the `group` have joined.
    fn join(
        &self,
        placement: Placement,
        group: &TrainerGroup,
        abort: &Abort,
    ) -> Result<Box<dyn Broadcasts>, DeviceError>;

    /// Fails unless the host has room for so many more bytes of tensors.
    fn check_room(&self, bytes: usize) -> Result<(), String>;

    /// Adds to what a trainer has sent the served tensors that it has left out. It blocks.
    fn complete(&self, sent: Tensors, served: ServedTensors) -> Result<Tensors, String>;
}

/// Gives all tensors of the served weights, in memory.
pub type ServedTensors<'a> = &'a dyn Fn() -> Result<Tensors, String>;

#[derive(Clone, Debug, Default)]
pub struct WeightsSource {
    pub folder: PathBuf,
    /// In place of the folder's.
    pub tensors: Option<Tensors>,
}

impl From<&Path> for WeightsSource {
    fn from(folder: &Path) -> Self {
        Self { folder: folder.into(), tensors: None }
    }
}

/// With all that may differ between two folders of one model.
pub struct NewWeights {
    pub staged: StagedWeights,
    pub fingerprint: String,
    /// As in [`ModelCard`](crate::ModelCard).
    pub text_files: HashMap<String, Vec<u8>>,
    pub images: Option<ImageSettings>,
}
