//! New weights and sleep leave no trace in any bit.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use baton_core::Request;
use baton_engine::{Completion, Engine, MemoryPart, SleepLevel, StagedWeights};
use baton_model::Model;
use serde_json::Value;

use crate::adapters::{random_adapter, with_slots};
use crate::{Backend, Fixture, Limits, engine, greedy};

/// A backend whose executors are [reloadable](baton_engine::Executor::is_reloadable).
pub trait ReloadBackend: Backend {
    fn stage(&self, model: &Model) -> StagedWeights;
}

/// Writes the model in `source` to `folder` as if it had been trained for `step` steps, from 0 to 15:
/// every float has changed a little, except in tensors of zeros.
/// Files that are there are overwritten in place.
pub fn save_checkpoint(source: &Path, folder: &Path, step: u8) {
    save_partly_trained(source, folder, step, "");
}

/// Like [`save_checkpoint`], and only the tensors with `part` in their names change.
pub fn save_partly_trained(source: &Path, folder: &Path, step: u8, part: &str) {
    fs::create_dir_all(folder).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), folder.join(entry.file_name()));
        if from.is_dir() {
            save_partly_trained(&from, &to, step, part);
            continue;
        }
        let mut bytes = fs::read(&from).unwrap();
        if from.extension().is_some_and(|it| it == "safetensors") {
            change_floats(&mut bytes, step, part);
        }
        fs::write(to, bytes).unwrap();
    }
}

fn change_floats(file: &mut [u8], step: u8, part: &str) {
    let (length, rest) = file.split_first_chunk_mut().unwrap();
    let (header, data) = rest.split_at_mut(u64::from_le_bytes(*length) as usize);
    let tensors: HashMap<String, Value> = serde_json::from_slice(header).unwrap();
    for (_, tensor) in tensors.iter().filter(|(name, _)| name.contains(part)) {
        // The byte that has the lowest bits of a bf16's mantissa.
        let (at, size) = match tensor["dtype"].as_str() {
            Some("BF16" | "F16") => (0, 2),
            Some("F32") => (2, 4),
            _ => continue,
        };
        let [start, end] = [0, 1].map(|it| tensor["data_offsets"][it].as_u64().unwrap() as usize);
        // GPTQ writes zeros for the biases of a model that has none.
        if data[start..end].iter().any(|&byte| byte != 0) {
            data[start..end].chunks_exact_mut(size).for_each(|float| float[at] ^= step);
        }
    }
}

/// After an update an engine gives the bits of one that was built from the new weights, though it
/// has the same prompts in its cache.
pub fn check_new_weights(backend: &impl ReloadBackend, fixture: &Fixture) {
    let folder = tempfile::tempdir().unwrap();
    save_checkpoint(&fixture.folder, folder.path(), 1);
    let new = Model::open(folder.path()).unwrap();
    let want = answers(&mut engine(backend, &new, limits()), fixture);

    let mut engine = engine(backend, &fixture.model, limits());
    assert!(engine.info().is_reloadable);
    assert!(answers(&mut engine, fixture) != want, "{}: the weights are alike", fixture.name);
    let staged = engine.check_weights(backend.stage(&new)).unwrap();
    engine.update_weights(staged, "new".into()).unwrap();
    assert!(answers(&mut engine, fixture) == want, "{}: the old weights show", fixture.name);
}

/// An engine wakes from either level, in either order, with the bits of a new one.
pub fn check_sleep(backend: &impl ReloadBackend, fixture: &Fixture) {
    let mut engine = engine(backend, &fixture.model, limits());
    let want = answers(&mut engine, fixture);
    for (level, parts) in [
        (SleepLevel::OffloadWeights, [MemoryPart::KvCache, MemoryPart::Weights]),
        (SleepLevel::DiscardWeights, [MemoryPart::Weights, MemoryPart::KvCache]),
    ] {
        assert!(engine.sleep(level).unwrap());
        parts.into_iter().for_each(|part| engine.wake_memory(part).unwrap());
        if level == SleepLevel::DiscardWeights {
            engine.restore_weights(backend.stage(&fixture.model)).unwrap();
        }
        assert!(answers(&mut engine, fixture) == want, "{}: after {level:?}", fixture.name);
    }
}

fn limits() -> Limits {
    with_slots(1, Limits { prefix_caching: true, ..Limits::new(2, 32, 64) })
}

/// One has an adapter, if the engine takes any.
fn answers(engine: &mut Engine, fixture: &Fixture) -> Vec<Completion> {
    let adapter = engine.info().adapters.map(|_| random_adapter(fixture, 0));
    let requests = [(3, None), (40, None), (20, adapter)]
        .map(|(len, adapter)| Request { adapter, ..greedy(&fixture.excerpt(len, len), 4) });
    while !engine.is_idle() {
        engine.step().expect("a step reports the pages that were lost");
    }
    engine.complete(requests.into()).expect("the requests are valid")
}
