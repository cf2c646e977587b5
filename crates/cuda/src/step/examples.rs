//! Rows for tests and benchmarks.

use std::collections::HashMap;

use baton_core::{PAGE_TOKENS, PageId, Row, RowInput, SlotId, TableUpdate};

/// A row that brings its whole page table, and whose tokens are below 256.
pub fn row(
    slot: usize,
    start: usize,
    tokens: usize,
    pages: impl IntoIterator<Item = usize>,
) -> Row {
    Row {
        slot: SlotId(slot as u32),
        input: RowInput::Chunk {
            start: start as u32,
            tokens: (slot..slot + tokens).map(|i| i as u32 % 256).collect(),
        },
        tables: vec![table(pages)],
        state: Default::default(),
        score: Vec::new(),
        sample: true,
    }
}

pub fn table(pages: impl IntoIterator<Item = usize>) -> TableUpdate {
    TableUpdate { first: 0, pages: pages.into_iter().map(|page| PageId(page as u32)).collect() }
}

/// Makes the rows of a step, of which some begin with the same pages.
#[derive(Default)]
pub struct SharedRows {
    pub rows: Vec<Row>,
    /// By their owner and their index in its table.
    pages: HashMap<(Owner, usize), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Prefix(usize),
    Slot(usize),
}

impl SharedRows {
    /// Pages count from zero.
    #[cfg(feature = "gpu-tests")]
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    /// Adds a row behind `prefixes`, each of which is a name and the position at which it ends.
    pub fn push(&mut self, prefixes: &[(usize, usize)], start: usize, tokens: usize) {
        let slot = self.rows.len();
        let page = |index| {
            let prefix = prefixes.iter().find(|&&(_, end)| index < end / PAGE_TOKENS);
            let owner = prefix.map_or(Owner::Slot(slot), |&(name, _)| Owner::Prefix(name));
            let next = self.pages.len();
            *self.pages.entry((owner, index)).or_insert(next)
        };
        let pages = (0..(start + tokens).div_ceil(PAGE_TOKENS)).map(page);
        self.rows.push(row(slot, start, tokens, pages));
    }

    /// Each run of `sharers` rows has a prefix of its own.
    pub fn alike(rows: usize, sharers: usize, prefix: usize, start: usize, tokens: usize) -> Self {
        let mut step = Self::default();
        (0..rows).for_each(|row| step.push(&[(row / sharers, prefix)], start, tokens));
        step
    }

    /// Steps that share in every way that attention tells apart.
    #[cfg(test)]
    pub fn of_every_kind() -> Vec<Self> {
        let behind = |prefix: usize, own_and_tokens: &mut dyn Iterator<Item = (usize, usize)>| {
            let mut step = Self::default();
            own_and_tokens
                .for_each(|(own, tokens)| step.push(&[(0, prefix)], prefix + own, tokens));
            step
        };
        let mut steps = Vec::new();
        for prefix in [256, 1023, 1024, 1100, 1152, 2047, 3000] {
            steps.push(behind(
                prefix,
                &mut [0, 1, 2, 130, 700, 1500].map(|own| (own, 1)).into_iter(),
            ));
            steps.push(behind(prefix, &mut (0..70).map(|row| (row * 37 % 200, 1))));
            steps.push(behind(prefix, &mut (0..24).map(|row| (row * 11, 1 + row % 5))));
        }
        steps.push(behind(9000, &mut (0..250).map(|row| (row % 100, 1))));

        // Samples of several prompts behind one system prompt, among strangers and chunks.
        let mut nested = Self::default();
        for row in 0..60 {
            let prefixes = [(0, 1400), (1 + row % 7, 1400 + row % 7 * 150)];
            match row % 10 {
                0 => nested.push(&[], 2500, 1),
                1 => nested.push(&prefixes, 2300, 10 + row),
                _ => nested.push(&prefixes, 2300 + row, 1),
            }
        }
        steps.push(nested);
        steps
    }
}
