//! From flags to engines.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_core::Placement;
use baton_engine::Engine;
use baton_loader::{EngineSettings, Loader};
use baton_model::{AnyModel, Baseline, Overrides};
use baton_worker::ModelCard;

use crate::card::{basic_card, card};
use crate::cli::ModelArgs;
use crate::engine_flags::EngineArgs;
use crate::reload::ModelReloader;

/// [`engines`], or a test's stand-in for it.
pub type LoadEngines =
    fn(&ModelArgs, &EngineArgs, &[Placement]) -> Result<(Vec<Engine>, ModelCard)>;

/// One engine for each of `placements`, the ranks of this process. Blocks for the download and the
/// load. What can be refused early is.
pub fn engines(
    source: &ModelArgs,
    args: &EngineArgs,
    placements: &[Placement],
) -> Result<(Vec<Engine>, ModelCard)> {
    args.adapters.check(source.names())?;
    let reports = &source.overrides.reports;
    let reports_experts = reports.enable_return_routed_experts;
    let settings = EngineSettings { hub: source.hub(), reports_experts, ..args.settings() };
    let loader = Loader::new(settings, placements)?;
    let folder = source.hub().locate(source.source(), source.revision.as_deref())?;
    let fingerprint = |of_model| source.overrides.fingerprint(of_model);
    let mut model = match open(&folder, source, args)? {
        AnyModel::Decoder(model) => model,
        AnyModel::Encoder(model) => {
            reports.routing(None)?;
            let card = basic_card(source, model.text_files(), Some(&model.pooler_config));
            source.overrides.check_template(&card)?;
            return Ok((vec![loader.encoder_engine(&model, fingerprint)?], card));
        }
    };
    if source.images.max_images() == 0 {
        model.vision = None;
    }
    baton_text::StopStrings::new(&model.generation.stop_strings, false)
        .context("`stop_strings` in generation_config.json cannot be used")?;
    let routing = reports.routing(model.pooler.is_none().then_some(&model.decoder))?;
    let adapters = args.adapters.open(source.hub(), &model, placements[0])?;
    let card = ModelCard { routing, adapters, ..card(source, &model) };
    source.overrides.check_template(&card)?;
    let engines = loader.engines(&model, fingerprint)?;
    let images = engines.first().and_then(|engine| source.images.settings(&model, engine));
    if images.is_none() {
        // The device cannot run the tower, so new weights must not bring one either.
        model.vision = None;
    }
    let baseline = Baseline::of(&model, overrides(source, args));
    let reloader = ModelReloader { loader, source: source.clone(), baseline, first_folder: folder };
    Ok((engines, ModelCard { images, reloader: Some(Arc::new(reloader)), ..card }))
}

fn overrides(source: &ModelArgs, args: &EngineArgs) -> Overrides {
    let context_limit = args.max_model_len.0.map(|limit| limit.get() as usize);
    Overrides { context_limit, ..source.overrides.of_files() }
}

/// An error names a file, whose text may not be what is at fault.
fn open(folder: &Path, source: &ModelArgs, args: &EngineArgs) -> Result<AnyModel> {
    let overrides = overrides(source, args);
    let model = AnyModel::open(folder, &overrides);
    match overrides.config.is_empty() && overrides.generation.is_empty() {
        true => Ok(model?),
        false => model.context("cannot load the model with its overrides"),
    }
}
