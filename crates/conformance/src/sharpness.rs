//! Shows that a fixture would notice the mistakes that it is there to catch.

use std::collections::HashMap;

use baton_core::{
    BatchExecutionDescriptor, PAGE_TOKENS, PageId, RowInput, SlotId, StepOutput, StepPlan,
    TableUpdate, TokenMask,
};
use baton_engine::{DeviceError, Executor, ExecutorInfo};
use baton_model::{ExpertsSpec, Mlp, Model, ModelSpec};

use crate::{Accuracy, Backend, Fixture, Limits, reference};

/// Makes RoPE, each layer's window, each scale, the routing, the experts and one KV page wrong in
/// turn, and expects each to miss the bar of the backend's precision.
pub fn check_fixture_is_sharp(backend: &impl Backend, fixture: &Fixture) {
    let limits = Limits { graphs: false, ..reference::limits(fixture, 32, 32) };
    let bar = Accuracy::bar(backend.precision(), fixture);
    let expect_miss = |mistake: &str, mut engine| {
        let accuracy = Accuracy::measure(&mut engine, &fixture.reference.cases);
        assert!(!accuracy.meets(bar), "{} passes with {mistake}: {accuracy:?}", fixture.name);
    };
    for (mistake, spec) in wrong_specs(&fixture.model.spec) {
        let mut model: Model = fixture.model.clone();
        model.spec = spec;
        expect_miss(&mistake, crate::engine(backend, &model, limits));
    }
    for (mistake, model) in wrong_experts(&fixture.model) {
        expect_miss(&mistake, crate::engine(backend, &model, limits));
    }
    let executor = backend.build(&fixture.model, &limits.executor_config());
    let executor = WrongPage { executor, tables: HashMap::new() };
    expect_miss("one wrong KV page", limits.engine_over(executor, &fixture.model));
}

fn wrong_specs(right: &ModelSpec) -> Vec<(String, ModelSpec)> {
    let mut specs = Vec::new();
    let mut add = |mistake: &str, change: &dyn Fn(&mut ModelSpec)| {
        let mut spec = right.clone();
        change(&mut spec);
        if spec != *right {
            specs.push((mistake.to_owned(), spec));
        }
    };
    // Unscaled frequencies fall from 1 by a constant ratio. Linear scaling keeps that ratio, and
    // the other kinds leave the fastest pairs alone.
    let ratio = f64::from(right.rope.inv_freq[1]) / f64::from(right.rope.inv_freq[0]);
    let unscaled: Vec<_> = (0..right.head_dim / 2).map(|i| ratio.powi(i as i32) as f32).collect();
    if unscaled.iter().zip(&right.rope.inv_freq).any(|(plain, scaled)| plain / scaled > 1.01) {
        add("no RoPE scaling", &|spec| spec.rope.inv_freq = unscaled.clone());
    }
    add("RoPE slowed by a tenth", &|spec| spec.rope.inv_freq.iter_mut().for_each(|x| *x *= 0.9));
    add("no RoPE magnitude", &|spec| spec.rope.magnitude = 1.0);
    add("no embedding scale", &|spec| spec.embedding_scale = 1.0);
    add("no residual scale", &|spec| spec.residual_scale = 1.0);
    add("no logit scale", &|spec| spec.logit_scale = 1.0);
    let usual_scale = (right.head_dim as f64).powf(-0.5) as f32;
    add("the usual attention scale", &|spec| spec.attention_scale = usual_scale);
    if let Some(experts @ ExpertsSpec { top_k, normalize, .. }) = right.experts {
        for wrong in [
            ExpertsSpec { top_k: top_k - 1, ..experts },
            ExpertsSpec { top_k: top_k + 1, ..experts },
            ExpertsSpec { normalize: !normalize, ..experts },
        ] {
            add(&format!("{wrong:?}"), &|spec| spec.experts = Some(wrong));
        }
    }
    for (index, layer) in right.layers.iter().enumerate().take(3) {
        let windows = match layer.window {
            Some(window) => vec![None, Some(window - 1), Some(window + 1)],
            None => vec![Some(PAGE_TOKENS as u32)],
        };
        for window in windows {
            let mistake = format!("the window {window:?} in layer {index}");
            add(&mistake, &|spec| spec.layers[index].window = window);
        }
    }
    specs
}

/// For each layer with experts, the model in which its last expert has the weights of its first.
fn wrong_experts(right: &Model) -> impl Iterator<Item = (String, Model)> {
    (0..right.weights.layers.len()).filter_map(|index| {
        let mut model = right.clone();
        let Mlp::Experts { experts, .. } = &mut model.weights.layers[index].mlp else {
            return None;
        };
        *experts.last_mut()? = experts[0].clone();
        Some((format!("one wrong expert in layer {index}"), model))
    })
}

/// Once a sequence has two full pages behind it, shows it the first in place of the latest.
struct WrongPage<E> {
    executor: E,
    /// For the slots that have not been tampered with yet.
    tables: HashMap<SlotId, Vec<PageId>>,
}

impl<E: Executor> Executor for WrongPage<E> {
    fn info(&self) -> &ExecutorInfo {
        self.executor.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        let mut plan = plan.clone();
        for row in &mut plan.rows {
            let RowInput::Chunk { start, .. } = row.input else { continue };
            if start == 0 {
                self.tables.insert(row.slot, Vec::new());
            }
            let Some(mut table) = self.tables.remove(&row.slot) else { continue };
            table.extend(row.tables.iter().flat_map(|update| &update.pages));
            if let full_pages @ 2.. = start as usize / PAGE_TOKENS {
                table[full_pages - 1] = table[0];
                row.tables = vec![TableUpdate { first: 0, pages: table }];
            } else {
                self.tables.insert(row.slot, table);
            }
        }
        self.executor.forward(&plan, descriptor)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.executor.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        self.executor.collect()
    }
}
