//! LoRA adapters: agreement with PEFT, and rows that do not feel each other's adapters.

use std::{fs, path::PathBuf, sync::Arc};

use baton_core::{ADAPTER_RANK_MAX, Adapter, AdapterLimits, AdapterWeights, LowRank, Request};
use baton_engine::{Completion, DraftPolicy, Drafter, Ngram, Speculation};
use baton_model::{AdapterTargets, files};
use serde::Deserialize;

use crate::{
    Accuracy, Backend, Fixture, Limits, Precision, engine,
    fixture::{read_reference, reference_path, root},
    greedy, reference,
};

const ADAPTERS: usize = 4;
/// A reference has under 100 positions, so in bf16 chance decides the worst of them, for PEFT too. Only the
/// mean is held to the usual bar.
const BF16_WORST_SLACK: f64 = 2.0;
/// One near tie between experts can move a position this far.
const BF16_EXPERTS_ERROR_MAX: f64 = 1.0;
const BF16_TOP_AGREEMENT_MIN: f64 = 0.9;

/// An adapter from `tests/fixtures/adapters`.
pub struct AdapterFixture {
    pub folder: PathBuf,
    pub adapter: Adapter,
    /// Its base, with what `tools/models/make_adapter_fixtures.py` recorded from PEFT.
    pub adapted: Fixture,
}

impl AdapterFixture {
    pub fn named(name: &str) -> Self {
        #[derive(Deserialize)]
        struct Config {
            base_model_name_or_path: String,
        }
        let folder = root().join("adapters").join(name);
        let config: Config = read_reference(&folder.join(files::ADAPTER_CONFIG));
        let base = root().join(config.base_model_name_or_path);
        let adapted = Fixture::open(&base, &reference_path(&format!("adapters/{name}")));
        let targets = AdapterTargets::new(&adapted.model.decoder, ADAPTER_RANK_MAX, false);
        let adapter = targets.read(&folder).unwrap_or_else(|error| panic!("{error}"));
        Self { folder, adapter, adapted }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(root().join("adapters")).expect("the fixtures have adapters");
        let mut names = Vec::from_iter(entries.map(|entry| entry.expect("an entry").file_name()));
        names.sort();
        names.into_iter().map(|name| Self::named(&name.to_string_lossy()))
    }
}

pub(crate) fn with_slots(slots: u32, limits: Limits) -> Limits {
    Limits { adapters: Some(AdapterLimits { slots, max_rank: ADAPTER_RANK_MAX }), ..limits }
}

/// Holds the adapter to the bar of the backend's precision, which the base alone must miss by far.
pub fn check_adapter_reference(backend: &impl Backend, fixture: &AdapterFixture) -> Accuracy {
    let AdapterFixture { adapter, adapted, .. } = fixture;
    let mut engine =
        engine(backend, &adapted.model, with_slots(1, reference::limits(adapted, 4, 128)));
    let without = Accuracy::measure(&mut engine, &adapted.reference.cases);
    let (precision, name) = (backend.precision(), &adapted.name);
    let mut bar = Accuracy::bar(precision, adapted);
    if precision == Precision::Bf16 {
        bar.top_agreement = BF16_TOP_AGREEMENT_MIN;
        bar.max_error = match adapted.model.decoder.moes().next() {
            Some(_) => BF16_EXPERTS_ERROR_MAX,
            None => BF16_WORST_SLACK * bar.max_error,
        };
    } else {
        assert!(without.max_error > 2.0 * bar.max_error, "{name} is too weak: {without:?}");
    }
    assert!(without.mean_error > 1.5 * bar.mean_error, "{name} is too weak: {without:?}, {bar:?}");
    reference::check_engine(&mut engine, (precision, bar), adapted, Some(adapter))
}

/// Requests with the same prompts and different adapters, or none, run one at a time on `alone`.
/// Then `together` must give the same bits for them all at once: with a slot for each adapter and
/// with too few, from the prefix cache, and with drafts. Those with none run first on an executor
/// that takes no adapters.
pub fn check_adapter_invariance(alone: &impl Backend, together: &impl Backend, fixture: &Fixture) {
    let adapters = Vec::from_iter((0..ADAPTERS).map(|seed| random_adapter(fixture, seed)));
    let request = |index: usize| Request {
        adapter: adapters.get(index % (ADAPTERS + 1)).cloned(),
        prompt_logprobs: index % 4 == 3,
        ..greedy(&fixture.excerpt(0, [37, 3][index / (ADAPTERS + 1)]), 4 + index as u32 % 3)
    };
    let requests = Vec::from_iter((0..2 * (ADAPTERS + 1)).map(request));
    let limits = Limits { states: 40, ..Limits::new(requests.len() as u32, 48, 64) };
    let one_by_one = |request: &Request| {
        let limits = if request.adapter.is_some() { with_slots(1, limits) } else { limits };
        let mut engine = engine(alone, &fixture.model, Limits { graphs: false, ..limits });
        engine.complete(vec![request.clone()]).expect("the request is valid").remove(0)
    };
    let want = Vec::from_iter(requests.iter().map(one_by_one));
    for (index, one) in want[..=ADAPTERS].iter().enumerate() {
        let is_unique = want[..index].iter().all(|other| other.tokens[0] != one.tokens[0]);
        assert!(is_unique, "{}: adapter {index} changes nothing", fixture.name);
    }

    let ngram = Ngram { drafts_max: 3, match_min: 1, match_max: 2 };
    for (slots, drafts) in [(ADAPTERS as u32, false), (2, true)] {
        let speculation = drafts.then(|| ngram.info());
        let limits = with_slots(slots, Limits { prefix_caching: true, speculation, ..limits });
        let mut engine = engine(together, &fixture.model, limits);
        if drafts {
            let logits_max = limits.executor_config().logits_max();
            let speculation = Speculation::new(Box::new(ngram), DraftPolicy::PINNED, logits_max);
            engine = engine.with_speculation(speculation);
        }
        for is_cached in [false, true] {
            let got = engine.complete(requests.clone()).expect("the requests are valid");
            let label = format!("{} with {slots} slots, cached: {is_cached}", fixture.name);
            assert_eq!(got[0].cached_tokens > 0, is_cached, "{label}");
            for (index, (got, want)) in got.into_iter().zip(&want).enumerate() {
                assert!(
                    Completion { cached_tokens: 0, ..got } == *want,
                    "{label}: request {index}"
                );
            }
        }
    }
}

/// Once nothing else has an adapter, the executor lets go of it with the next step.
pub fn check_unloaded_adapter_is_freed(backend: &impl Backend, fixture: &Fixture) {
    let mut engine = engine(backend, &fixture.model, with_slots(4, Limits::new(2, 32, 64)));
    let mut answer = |adapter| {
        let request = Request { adapter, ..greedy(&fixture.excerpt(0, 5), 4) };
        engine.complete(vec![request]).expect("the request is valid")
    };
    let adapter = random_adapter(fixture, 0);
    let first = adapter.weights.iter().flat_map(|it| it.0.values()).next().expect("a module");
    let values = Arc::downgrade(&first.a);
    let want = answer(Some(adapter));
    (0..2).for_each(|_| drop(answer(None)));
    assert_eq!(values.strong_count(), 0, "{}: a slot still has the adapter", fixture.name);
    assert!(answer(Some(random_adapter(fixture, 0))) == want, "{}: loaded again", fixture.name);
}

/// The first changes every module. The others leave some out, and ranks differ between modules.
pub(crate) fn random_adapter(fixture: &Fixture, seed: usize) -> Adapter {
    let mut state = seed as u64 + 1;
    let mut values = |count: usize, size: f32| -> Arc<[f32]> {
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 40) as f32 / (1 << 23) as f32 - 1.0
        };
        (0..count).map(|_| size * next()).collect()
    };
    let targets = AdapterTargets::new(&fixture.model.decoder, ADAPTER_RANK_MAX, false);
    let mut weights = AdapterWeights::default();
    for (index, (module, [outputs, inputs])) in targets.modules().enumerate().step_by(seed + 1) {
        let rank = [1, 3, 17][(index + seed) % 3];
        let a = values(rank * inputs, (inputs as f32).sqrt().recip());
        let b = values(rank * outputs, 0.2);
        weights.0.insert(module.into(), LowRank { rank, scale: 0.75, a, b });
    }
    weights.into_adapter()
}
