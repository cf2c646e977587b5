//! The model that `--speculative-config` names, if it names one.

use anyhow::{Context, Result, anyhow};
use baton_engine::{EngineInfo, ModelDrafter, ModelDrafterConfig};
use baton_hub::HubSettings;
use baton_model::{DraftModel, Model};

use crate::EngineSettings;
use crate::speculation::{Checkpoint, Method, ModelKind};

/// Blocks for the download. A drafter that does not fit `target` is refused.
pub fn open(settings: &EngineSettings, target: &Model) -> Result<Option<DraftModel>> {
    let has_state = target.decoder.recurrents().next().is_some();
    let drafter = match settings.speculative_config.as_ref().map(|config| &config.method) {
        Some(Method::Model { kind, .. }) => load(kind, &settings.hub, target).map(Some),
        Some(Method::Lookahead(_)) if has_state => Err(anyhow!(
            "lookahead's guesses branch, and the state of this model's recurrent layers cannot; use \
             mtp or ngram"
        )),
        _ => Ok(None),
    };
    drafter.context("cannot use the drafter of --speculative-config")
}

fn load(kind: &ModelKind, hub: &HubSettings, target: &Model) -> Result<DraftModel> {
    let drafter = match kind {
        ModelKind::DraftModel(Checkpoint { model, revision }) => {
            DraftModel::standalone(&hub.locate(model, revision.as_deref())?, target)
        }
        ModelKind::Eagle3(Checkpoint { model, revision }) => {
            DraftModel::eagle3(&hub.locate_head(model, revision.as_deref())?, target)
        }
        ModelKind::Mtp => DraftModel::mtp(target),
    };
    Ok(drafter?)
}

/// What drives `model` in `engine`'s executor.
pub fn drafter(
    model: &DraftModel,
    drafts_max: u32,
    pass_cost: f32,
    engine: &EngineInfo,
) -> ModelDrafter {
    let max_positions = model.limits().max_positions;
    if max_positions < engine.scheduler.max_model_len {
        tracing::warn!(
            "the drafter's context is {max_positions} tokens; longer requests get no drafts"
        );
    }
    ModelDrafter::new(ModelDrafterConfig {
        drafts_max,
        pass_cost,
        model: model.limits(),
        max_num_batched_tokens: engine.scheduler.max_num_batched_tokens,
    })
}
