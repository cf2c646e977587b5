use std::collections::{HashMap, HashSet};

use baton_core::{PAGE_TOKENS, Row};

use super::*;
use crate::step::{
    Strands,
    examples::{SharedRows, row},
};

fn planner(heads: usize, kv_heads: usize, head_dim: usize, window: Option<u32>) -> Planner {
    let shape = HeadShape::plain(heads, kv_heads, head_dim);
    Planner::new(shape, window, KernelSet::Hopper, 132)
}

fn llama() -> Planner {
    planner(32, 8, 128, None)
}

fn plan_rows(planner: Planner, rows: &[Row]) -> ItemPlan {
    let mut prefixes = Prefixes::new(1, rows.len());
    prefixes.update(rows);
    planner.plan(&Strands::of(rows).strands, &prefixes)
}

/// Rows are (start, tokens), and share nothing.
fn plan(planner: Planner, rows: &[(u32, u32)]) -> Vec<Item> {
    let rows = rows.iter().enumerate().map(|(slot, &(start, n))| row(slot, start as _, n as _, []));
    let ItemPlan { mut items, folds, .. } = plan_rows(planner, &rows.collect::<Vec<_>>());
    items.truncate(items.len() - folds);
    items
}

/// Items are (row, first query, queries, part, parts).
#[track_caller]
fn check(rows: &[(u32, u32)], want: &[(u32, u32, u16, u16, u16)]) {
    let brief = |i: &Item| (i.start, i.first_query, i.queries, i.part, i.parts);
    assert_eq!(plan(llama(), rows).iter().map(brief).collect::<Vec<_>>(), want);
}

/// `want` is how many parts of how many tiles each of `rows` decodes at `position` has.
#[track_caller]
fn check_split(planner: Planner, rows: usize, position: u32, want: (u16, u16)) {
    let items = plan(planner, &vec![(position, 1); rows]);
    assert_eq!(items.len(), rows * usize::from(want.0.max(1)));
    assert!(items.iter().all(|item| (item.parts, item.part_tiles) == want), "{:?}", items[0]);
}

#[test]
fn items_cover_the_queries_longest_first() {
    check(&[(5, 1), (900, 1)], &[(1, 0, 4, 0, 0), (0, 0, 4, 0, 0)]);
    check(&[(100, 72)], &[(0, 128, 128, 0, 0), (0, 0, 128, 0, 0), (0, 256, 32, 0, 0)]);
    check(&[(1023, 1)], &[(0, 0, 4, 0, 0)]); // exactly one segment
    check(&[(1024, 1)], &[(0, 0, 4, 0, 2), (0, 0, 4, 1, 2)]);
}

#[test]
fn only_what_would_leave_the_gpu_idle_is_split() {
    check_split(llama(), 128, 2000, (0, 0));
    let one_long = plan(llama(), &[vec![(2000, 1); 127], vec![(100_000, 1)]].concat());
    assert!(one_long.iter().all(|item| (item.parts > 0) == (item.start == 127)));
}

#[test]
fn wide_heads_are_split_by_tile_while_few_rows_are_short() {
    let (sliding, full) = (planner(16, 8, 256, Some(1024)), planner(16, 2, 512, None));
    check_split(sliding, 1, 100, (0, 0));
    check_split(sliding, 1, 1000, (8, 1));
    check_split(sliding, 128, 1000, (0, 0));
    check_split(full, 32, 1100, (2, 8));
    check_split(full, 8, 2000, (16, 1));
    check_split(full, 1, 32_000, (32, 8));
}

#[test]
fn only_the_keys_in_a_window_count() {
    check_split(planner(16, 8, 256, Some(1024)), 1, 100_000, (9, 1));
    check_split(planner(32, 8, 128, Some(4096)), 1, 100_000, (5, 8));
}

#[test]
fn a_short_window_is_not_split() {
    for position in [1030, 1500, 100_000] {
        check_split(planner(64, 8, 64, Some(128)), 1, position, (0, 0));
    }
}

#[test]
fn a_wide_chunk_is_not_split_for_the_sake_of_one_window() {
    let items = plan(planner(16, 8, 256, Some(1024)), &[(16_000, 512)]);
    assert_eq!(items.iter().map(|item| item.parts).collect::<Vec<_>>(), [0; 8]);
}

#[test]
fn parts_cover_a_window_wherever_below_its_bound_a_row_starts() {
    for (window, tokens) in [(300, 1), (1024, 1), (1025, 1), (1026, 1), (1024, 3)] {
        let planner = planner(16, 8, 256, Some(window));
        for bound in 1000..1300 {
            let item = plan(planner, &[(bound as u32, tokens as u32)])[0];
            let part_keys = usize::from(item.part_tiles) * TILE_KEYS;
            for start in 0..=bound {
                let first_part = planner.first_key(start) / part_keys;
                let end = (first_part + usize::from(item.parts)) * part_keys;
                assert!(end >= start + tokens, "{window} keys at {start}, below {bound}");
            }
        }
    }
}

#[test]
fn a_chunk_is_split_only_past_its_last_good_round() {
    let whole = |rows| plan(llama(), rows).iter().filter(|item| item.parts == 0).count();
    assert_eq!(whole(&[(16_000, 512)]), 16);
    assert_eq!(whole(&[(32_000, 1), (16_000, 511)]), 16);
    assert_eq!(whole(&[(16_000, 576)]), 16);
    assert_eq!(whole(&[(16_000, 256)]), 0);
}

#[test]
fn items_that_share_a_segment_are_neighbours() {
    let want = [(0, 128, 128, 0, 2), (0, 0, 128, 0, 2), (0, 128, 128, 1, 2), (0, 0, 128, 1, 2)];
    check(&[(1500, 64)], &want);
}

#[test]
fn splits_stay_within_their_buffer() {
    for planner in [llama(), planner(16, 2, 512, None)] {
        let items = plan(planner, &[(400_000, 192)]);
        assert!(items.len() * words_of::<Item>() <= planner.words_max(1, 192));
        assert!(items.iter().any(|item| item.parts == 0));
        let end = |i: &Item| i.first_partial as usize + usize::from(i.parts * i.queries);
        assert!(items.iter().all(|item| end(item) <= planner.shape.partials_max()));
    }
}

/// For each block, the items that it takes, whatever their KV head.
fn items_of_blocks(planner: Planner, plan: &ItemPlan) -> Vec<Vec<Item>> {
    let next = |&unit: &u32| Some(plan.next_units[unit as usize]).filter(|&next| next != NONE);
    let item = |unit: u32| plan.items[unit as usize / planner.shape.kv_heads];
    let first = |block| plan.first_units.get(block).copied().unwrap_or(block as u32);
    let blocks = 0..planner.grid.blocks.min(plan.next_units.len());
    blocks.map(|block| iter::successors(Some(first(block)), next).map(item).collect()).collect()
}

/// The tiles that the busiest block reads, if every item is split.
fn busiest_tiles(planner: Planner, step: &SharedRows) -> u32 {
    let tiles = |item: &Item| {
        let end = step.rows[item.start as usize].input.end_max().div_ceil(TILE_KEYS as u32);
        item.tiles.min(end - item.first_tile) + u32::from(item.tiles_after)
    };
    let blocks = items_of_blocks(planner, &plan_rows(planner, &step.rows));
    blocks.iter().map(|items| items.iter().map(tiles).sum()).max().unwrap()
}

/// Follows the plan as the kernel does. Each query must get each tile of its keys once, from its own pages.
fn check_reads(planner: Planner, rows: &[Row]) {
    const TILE_PAGES: usize = TILE_KEYS / PAGE_TOKENS;
    let (plan, group) = (plan_rows(planner, rows), planner.group());
    let units: usize = items_of_blocks(planner, &plan).iter().map(Vec::len).sum();
    assert_eq!(units, plan.next_units.len());
    let tokens = rows.iter().map(|row| row.input.num_tokens() as usize).sum();
    let words = plan.items.len() * words_of::<Item>() + units + plan.first_units.len();
    assert!(words <= planner.words_max(rows.len(), tokens));

    // By row and first query: the queries, and the tiles that they got.
    let mut got = HashMap::<_, (usize, Vec<u32>)>::new();
    let mut partials = HashSet::new();
    let mut read = |item: &Item, first_tile: u32| {
        let (queries, tiles) = got.entry((item.start, item.first_query)).or_default();
        *queries = item.queries.into();
        tiles.extend(if item.parts == 0 {
            0..1000
        } else {
            first_tile..item.first_tile + item.tiles
        });
        for query in 0..if item.parts == 0 { 0 } else { *queries } {
            let partial = item.first_partial as usize
                + query * usize::from(item.parts)
                + usize::from(item.part);
            assert!(partial < planner.shape.partials_max() && partials.insert(partial));
        }
    };
    for item in &plan.items[..units / planner.shape.kv_heads] {
        if item.sharer == NONE {
            read(item, item.first_tile);
            continue;
        }
        assert!(usize::from(item.queries) <= planner.grid.item_queries);
        let end = item.first_tile + item.tiles;
        let pages =
            |item: &Item| &rows[item.slot as usize].tables[0].pages[..end as usize * TILE_PAGES];
        let (mut before, mut seat) = (item, 0);
        while seat < item.queries {
            let sharer = &plan.items[before.sharer as usize];
            let seats = &plan.items[item.sharer as usize + usize::from(seat) / group..];
            assert!(seats[..usize::from(sharer.queries) / group].iter().all(|each| each == sharer));
            assert_eq!((sharer.seat, sharer.part, sharer.first_tile), (seat, item.part, end));
            assert_eq!(u32::from(before.tiles_after - sharer.tiles_after), sharer.tiles);
            assert_eq!(sharer.tiles == 0, item.tiles_after == 0);
            assert!(pages(sharer) == pages(item));
            read(sharer, item.first_tile);
            (before, seat) = (sharer, seat + sharer.queries);
        }
        assert_eq!((seat, before.tiles_after), (item.queries, 0));
    }

    let partials_of = |fold: &Item| {
        (fold.first_partial as usize..).take(usize::from(fold.queries) * usize::from(fold.parts))
    };
    let folds = &plan.items[plan.items.len() - plan.folds..];
    assert!(folds.iter().flat_map(partials_of).all(|partial| partials.remove(&partial)));
    assert!(partials.is_empty());

    assert_eq!(got.values().map(|(queries, _)| queries).sum::<usize>(), tokens * group);
    for ((row, first_query), (queries, mut tiles)) in got {
        let start = rows[row as usize].input.start_max() as usize;
        let end = start + (first_query as usize + queries).div_ceil(group);
        tiles.sort();
        assert!(tiles.len() * TILE_KEYS >= end && tiles.iter().zip(0..).all(|(&a, b)| a == b));
    }
}

#[test]
fn every_query_gets_its_own_keys_once_whatever_is_shared() {
    let planners =
        [llama(), planner(9, 3, 64, None), planner(16, 2, 512, None), planner(2, 2, 16, None)];
    for step in SharedRows::of_every_kind() {
        planners.into_iter().for_each(|planner| check_reads(planner, &step.rows));
    }
}

#[test]
fn a_short_chunk_on_a_long_context_starts_with_a_long_part() {
    let items = plan(llama(), &[(31_800, 200)]);
    assert_eq!(items.iter().filter(|item| item.tiles > 100).count(), 6);
    assert!(items.iter().all(|item| item.tiles == 8 || item.part == 0));
    for (start, tokens) in [(31_800, 200), (31_936, 64), (16_000, 576), (8000, 100)] {
        check_reads(llama(), &[row(0, start, tokens, [])]);
    }
}

/// `decodes` rows at `position`, and a chunk.
fn mixed(decodes: usize, position: usize, (start, tokens): (usize, usize)) -> SharedRows {
    let mut step = SharedRows::alike(decodes, 1, 0, position, 1);
    step.push(&[], start, tokens);
    step
}

#[test]
fn a_short_chunk_does_not_wait_for_longer_decodes() {
    let plan = plan_rows(llama(), &mixed(32, 1150, (800, 224)).rows);
    let blocks = items_of_blocks(llama(), &plan);
    let with_chunk = blocks.iter().filter(|items| items.iter().any(|item| item.queries > 4));
    assert!(with_chunk.clone().count() == 56 && with_chunk.clone().all(|items| items.len() == 2));
}

#[test]
fn half_of_the_blocks_decode_before_a_long_chunk() {
    let step = mixed(3, 12_000, (11_492, 508));
    check_reads(llama(), &step.rows);
    let blocks = items_of_blocks(llama(), &plan_rows(llama(), &step.rows));
    let starting_with_chunk = blocks.iter().filter(|items| items[0].queries > 4);
    assert_eq!(starting_with_chunk.count(), 64);
}

#[test]
fn sharers_stay_within_the_buffer_of_partials() {
    let rows = SharedRows::alike(100, 50, 40_000, 40_100, 4).rows;
    check_reads(llama(), &rows);
    let items = plan_rows(llama(), &rows).items;
    assert!(
        items.iter().any(|item| item.sharer != NONE) && items.iter().any(|item| item.parts == 0)
    );
}

#[test]
fn a_shared_prefix_takes_most_of_the_work_off_every_block() {
    // Apart, each block would read 155 tiles.
    assert!(busiest_tiles(llama(), &SharedRows::alike(40, 40, 8000, 8160, 1)) <= 24);
    assert!(busiest_tiles(llama(), &SharedRows::alike(80, 8, 4000, 4064, 1)) <= 32);
    // With blocks to spare, a bundle is hardly longer than a segment.
    assert_eq!(busiest_tiles(llama(), &SharedRows::alike(8, 8, 4000, 4064, 1)), 9);
}

#[test]
fn bundles_outgrow_a_fair_share_only_if_the_step_ends_sooner() {
    let sharers_max = |rows, prefix, start| {
        let plan = plan_rows(llama(), &SharedRows::alike(rows, rows, prefix, start, 1).rows);
        let with_own_tiles = plan.items.iter().filter(|item| item.tiles_after > 0);
        with_own_tiles.map(|item| item.queries / 4).max().unwrap()
    };
    assert_eq!(sharers_max(40, 8000, 8159), 7); // a fair share has room for 4
    assert_eq!(sharers_max(128, 500, 1099), 10); // with 14, some blocks would have no bundle
}

#[test]
fn rows_are_not_bundled_in_a_window_or_for_little_gain() {
    let is_bundled = |planner, prefix, start| {
        let plan = plan_rows(planner, &SharedRows::alike(64, 64, prefix, start, 1).rows);
        plan.items.iter().any(|item| item.sharer != NONE)
    };
    assert!(is_bundled(llama(), 256, 300));
    assert!(!is_bundled(llama(), 255, 300));
    assert!(!is_bundled(llama(), 512, 20_000));
    assert!(!is_bundled(planner(32, 8, 128, Some(4096)), 256, 300));
}
