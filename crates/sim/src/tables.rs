//! One slot's page tables in the fake executor. They panic on a read of anything but what the slot wrote.

use baton_core::{CacheKind, PAGE_TOKENS, PageId, TableUpdate};

use crate::model::{Context, Kv};

pub(crate) type Pool = [[u64; PAGE_TOKENS]];

struct Table {
    kind: CacheKind,
    /// By index. An entry is dropped as soon as it may not be read.
    pages: Vec<Option<PageId>>,
}

impl Table {
    /// The first position that `position` attends to.
    fn first_seen(&self, position: u32) -> u32 {
        match self.kind {
            CacheKind::Full => 0,
            CacheKind::Window(tokens) => (position + 1).saturating_sub(tokens),
        }
    }

    fn cell<'a>(&self, pool: &'a mut Pool, position: u32) -> &'a mut u64 {
        let page = self.pages[index(position)].expect("the table has the page");
        &mut pool[page.0 as usize][position as usize % PAGE_TOKENS]
    }
}

fn index(position: u32) -> usize {
    position as usize / PAGE_TOKENS
}

/// Each group stores each position under a mask of its own, so that no page can pass for another.
fn mask(group: usize, position: u32) -> u64 {
    ((group as u64) << 32 | position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[derive(Default)]
pub(crate) struct Tables(Vec<Table>);

impl Tables {
    pub fn new(groups: &[CacheKind]) -> Self {
        Self(groups.iter().map(|&kind| Table { kind, pages: Vec::new() }).collect())
    }

    /// Prepares for a row that starts at position `start`.
    pub fn update(&mut self, start: u32, updates: &[TableUpdate]) {
        assert!(updates.is_empty() || updates.len() == self.0.len(), "an update for each group");
        for (group, table) in self.0.iter_mut().enumerate() {
            // Pages that only rejected drafts were in have been given back.
            table.pages.truncate((start as usize).div_ceil(PAGE_TOKENS));
            if let Some(TableUpdate { first, pages }) = updates.get(group) {
                assert!(table.pages.len() <= *first as usize, "a page in use is replaced");
                table.pages.resize(*first as usize, None);
                table.pages.extend(pages.iter().copied().map(Some));
            }
            let first_read = index(table.first_seen(start));
            table.pages[..first_read].fill(None);
        }
    }

    /// The pages of the positions from `start` on, in every group.
    pub fn pages_from(&self, start: u32) -> impl Iterator<Item = PageId> {
        self.0.iter().flat_map(move |table| table.pages[index(start)..].iter().flatten().copied())
    }

    /// What the token at `position` attends to, on which all groups must agree.
    pub fn context(&self, pool: &mut Pool, position: u32) -> Context {
        let attend = |(group, table): (usize, &Table)| {
            let seen = table.first_seen(position)..position;
            Context::attend(seen.map(|at| Kv(*table.cell(pool, at) ^ mask(group, at))))
        };
        let contexts: Vec<_> = self.0.iter().enumerate().map(attend).collect();
        assert!(contexts.iter().all(|&context| context == contexts[0]), "the groups disagree");
        contexts[0]
    }

    pub fn write(&self, pool: &mut Pool, position: u32, kv: Kv) {
        for (group, table) in self.0.iter().enumerate() {
            *table.cell(pool, position) = kv.0 ^ mask(group, position);
        }
    }
}
