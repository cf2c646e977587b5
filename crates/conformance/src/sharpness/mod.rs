//! Shows that a fixture would notice the mistakes that it is there to catch.

mod mistakes;

use std::collections::HashMap;

use baton_core::{PAGE_TOKENS, PageId, RowInput, SlotId, StepPlan, TableUpdate};
use baton_engine::Executor;

use crate::{Accuracy, Backend, Fixture, Limits, intercepted::Intercepted, reference};

/// Makes RoPE, each layer's window, each scale and optional norm, the routing, the experts, the
/// recurrence and one KV page wrong in turn,
/// and expects each to miss the bar of the backend's precision.
pub fn check_fixture_is_sharp(backend: &impl Backend, fixture: &Fixture) {
    let limits = Limits { graphs: false, ..reference::limits(fixture, 32, 32) };
    let bar = Accuracy::bar(backend.precision(), fixture);
    let mut unnoticed = Vec::new();
    let mut expect_miss = |mistake: &str, mut engine| {
        let accuracy = Accuracy::measure(&mut engine, &fixture.reference.cases);
        unnoticed.extend(accuracy.meets(bar).then(|| format!("{mistake}: {accuracy:?}")));
    };
    for (mistake, decoder) in mistakes::wrong_decoders(&fixture.model.decoder) {
        let mut model = fixture.model.clone();
        model.decoder = decoder;
        expect_miss(&mistake, crate::engine(backend, &model, limits));
    }
    let executor = with_wrong_page(crate::executor(backend, &fixture.model, limits));
    expect_miss("one wrong KV page", limits.engine_over(executor, &fixture.model));
    assert!(unnoticed.is_empty(), "{} passes with {unnoticed:#?}", fixture.name);
}

/// Once a sequence has two full pages behind it, shows it the first in place of the latest.
fn with_wrong_page(executor: impl Executor) -> impl Executor {
    let groups = executor.info().groups.len();
    // A table for each group, for the slots that have not been tampered with yet.
    let mut intact: HashMap<SlotId, Vec<Vec<PageId>>> = HashMap::new();
    let before_step = move |plan: &mut StepPlan| {
        for row in &mut plan.rows {
            let RowInput::Chunk { start, .. } = row.input else { continue };
            if start == 0 {
                intact.insert(row.slot, vec![Vec::new(); groups]);
            }
            let Some(mut tables) = intact.remove(&row.slot) else { continue };
            tables.iter_mut().zip(&row.tables).for_each(|(table, new)| table.extend(&new.pages));
            if let full_pages @ 2.. = start as usize / PAGE_TOKENS {
                tables.iter_mut().for_each(|table| table[full_pages - 1] = table[0]);
                row.tables =
                    tables.into_iter().map(|pages| TableUpdate { first: 0, pages }).collect();
            } else {
                intact.insert(row.slot, tables);
            }
        }
    };
    Intercepted { executor, before_step }
}
