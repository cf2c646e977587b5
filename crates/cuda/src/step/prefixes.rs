//! The host's copy of the page tables, which tells how far two sequences have the same pages.

use baton_core::{PAGE_TOKENS, PageId, Row};

use super::Strand;

/// Pages are compared this many at a time.
const RUN_PAGES: usize = 8;

pub struct Prefixes {
    /// `[group][slot]`, for the groups that keep all their pages.
    tables: Vec<Vec<Vec<PageId>>>,
}

impl Prefixes {
    /// With no `full_groups`, no sequences have anything in common.
    pub fn new(full_groups: usize, slots: usize) -> Self {
        Self { tables: vec![vec![Vec::new(); slots]; full_groups] }
    }

    /// Must see the rows of every step, as the device's tables do.
    pub fn update(&mut self, rows: &[Row]) {
        for row in rows {
            for (tables, update) in self.tables.iter_mut().zip(&row.tables) {
                if !update.pages.is_empty() {
                    let table = &mut tables[row.slot.0 as usize];
                    table.resize(update.first as usize, PageId(0));
                    table.extend(&update.pages);
                }
            }
        }
    }

    /// Sorts by pages, so that sequences with long prefixes in common become neighbours.
    pub fn sort<T>(&self, list: &mut [T], strand: impl Fn(&T) -> &Strand) {
        let Some(tables) = self.tables.first() else { return };
        list.sort_by(|a, b| {
            let [a, b] = [a, b].map(|each| &tables[strand(each).slot as usize]);
            let same = common_pages(a, b);
            a.get(same).cmp(&b.get(same))
        });
    }

    /// How many of their first positions both strands find in the same pages, in every full group.
    ///
    /// All of those lie before both rows. The host may not know where a row starts, but the page that
    /// the row writes to is in no other slot's table.
    pub fn common_tokens(&self, a: &Strand, b: &Strand) -> usize {
        let in_group =
            |tables: &Vec<Vec<_>>| common_pages(&tables[a.slot as usize], &tables[b.slot as usize]);
        let pages = self.tables.iter().map(in_group).min().unwrap_or(0);
        (pages * PAGE_TOKENS).min(a.row_start_max.min(b.row_start_max) as usize)
    }
}

fn common_pages(a: &[PageId], b: &[PageId]) -> usize {
    let runs = a.as_chunks::<RUN_PAGES>().0.iter().zip(b.as_chunks::<RUN_PAGES>().0);
    let same = runs.take_while(|(a, b)| a == b).count() * RUN_PAGES;
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use baton_core::TableUpdate;

    use super::*;
    use crate::step::{
        Strands,
        examples::{row, table},
    };

    /// The tokens that the first two rows have in common, after they have updated the tables.
    fn common(prefixes: &mut Prefixes, rows: &[Row]) -> usize {
        prefixes.update(rows);
        let strands = Strands::of(rows).strands;
        prefixes.common_tokens(&strands[0], &strands[1])
    }

    #[test]
    fn tables_are_kept_from_step_to_step_until_they_are_replaced() {
        let prefixes = &mut Prefixes::new(1, 2);
        let rows = [row(0, 400, 1, 0..26), row(1, 400, 1, (0..19).chain(50..57))];
        assert_eq!(common(prefixes, &rows), 19 * 16);
        assert_eq!(common(prefixes, &[row(0, 401, 1, []), row(1, 401, 1, [])]), 19 * 16);

        let replaced = vec![TableUpdate { first: 10, ..table(60..76) }];
        let rows = [row(0, 402, 1, []), Row { tables: replaced, ..row(1, 402, 1, []) }];
        assert_eq!(common(prefixes, &rows), 10 * 16);
        assert_eq!(common(prefixes, &[row(0, 403, 1, []), row(1, 400, 1, 80..106)]), 0);
    }

    #[test]
    fn nothing_from_a_rows_start_on_is_in_common() {
        let rows = [row(0, 400, 1, 0..26), row(1, 100, 200, 0..26)];
        assert_eq!(common(&mut Prefixes::new(1, 2), &rows), 100);
    }

    #[test]
    fn pages_must_be_the_same_in_every_full_group() {
        let rows = [0, 1].map(|slot| {
            let tables = [20, 12, 0].map(|same| table((0..same).chain(100 * slot + 50..).take(26)));
            Row { tables: tables.into(), ..row(slot, 400, 1, []) }
        });
        let by_groups = [0, 1, 2].map(|groups| common(&mut Prefixes::new(groups, 2), &rows));
        assert_eq!(by_groups, [0, 20 * 16, 12 * 16]);
    }
}
