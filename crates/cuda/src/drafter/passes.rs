//! Turns a draft plan into the steps of the drafter's own model.

use baton_core::{DraftPlan, DraftRow, Row, RowInput, StepPlan, TableUpdate};

#[derive(Debug, PartialEq)]
pub struct DraftPass {
    pub step: StepPlan,
    /// For each row that samples: its index in the draft plan, and its draft's real position.
    pub drafts: Vec<(usize, u32)>,
    /// For each token, its row among the target's taps, or among the outputs of the pass before.
    pub states: Vec<u32>,
}

/// A pass's outputs have a row for each of its rows of logits if `outputs_by_logits`, or else for
/// each of its tokens.
pub fn passes(plan: &DraftPlan, outputs_by_logits: bool) -> Vec<DraftPass> {
    // For each row of the plan, where its latest output is.
    let mut outputs = vec![0; plan.rows.len()];
    let make = |number| {
        let mut pass =
            DraftPass { step: StepPlan::default(), drafts: Vec::new(), states: Vec::new() };
        let mut tokens = 0;
        for (index, row) in plan.rows.iter().enumerate() {
            if number >= row.drafts.max(1) {
                continue;
            }
            match number {
                0 => pass.states.extend(&row.states),
                _ => pass.states.push(outputs[index]),
            }
            let fed = step_row(row, number);
            tokens += fed.input.num_tokens();
            outputs[index] = if outputs_by_logits { pass.drafts.len() as u32 } else { tokens - 1 };
            pass.drafts.extend(fed.sample.then_some((index, row.first_draft_at + number)));
            pass.step.rows.push(fed);
        }
        pass
    };
    (0..plan.num_passes()).map(make).collect()
}

fn step_row(row: &DraftRow, pass: u32) -> Row {
    let (input, new_pages) = match pass {
        0 => (RowInput::Chunk { start: row.start, tokens: row.tokens.clone() }, &row.new_pages[..]),
        _ => {
            let position_max = row.start + row.tokens.len() as u32 + pass - 1;
            (RowInput::Pending { position_max }, &[][..])
        }
    };
    Row {
        slot: row.slot,
        input,
        tables: vec![TableUpdate { first: row.first_new_page, pages: new_pages.to_vec() }],
        state: Default::default(),
        score: Vec::new(),
        sample: row.drafts > 0,
    }
}

#[cfg(test)]
mod tests {
    use baton_core::SlotId;

    use super::*;

    #[test]
    fn each_pass_reads_what_its_row_made_in_the_one_before() {
        // (states, drafts) of each row
        let rows = [(vec![7, 8, 9], 0), (vec![0, 1], 2), (vec![4], 3)];
        let row = |((states, drafts), slot): ((Vec<u32>, u32), u32)| DraftRow {
            slot: SlotId(slot),
            start: 10,
            tokens: vec![0; states.len()],
            first_new_page: 0,
            new_pages: Vec::new(),
            states,
            drafts,
            first_draft_at: 100 * slot,
        };
        let plan = DraftPlan { rows: rows.into_iter().zip(0..).map(row).collect() };
        let states = |by_logits| -> Vec<_> {
            passes(&plan, by_logits).into_iter().map(|pass| pass.states).collect()
        };
        assert_eq!(states(false), [vec![7, 8, 9, 0, 1, 4], vec![4, 5], vec![1]]);
        assert_eq!(states(true), [vec![7, 8, 9, 0, 1, 4], vec![0, 1], vec![1]]);

        let last = passes(&plan, false).pop().unwrap();
        assert_eq!(last.drafts, [(2, 202)]);
        assert_eq!(last.step.rows[0].input.end_max(), plan.rows[2].end());
    }
}
