use std::iter;
use std::ops::Range;

use baton_core::PageHash;

use super::*;

fn blocks(pages: Range<u32>) -> Vec<BlockPages> {
    pages.map(|page| BlockPages { name: PageHash([0; 32]), pages: vec![PageId(page)] }).collect()
}

#[test]
fn a_short_load_does_not_wait_for_the_end_of_a_long_one() {
    let now = Instant::now();
    let mut loads = Loads::new(now);
    loads.push(blocks(0..7), SLACK_MAX, now);
    loads.push(blocks(10..13), SLACK_MAX, now);
    let order = iter::from_fn(|| loads.next(2)).flat_map(|piece| piece.blocks);
    assert_eq!(Vec::from_iter(order.map(|it| it.pages[0].0)), [0, 1, 10, 11, 2, 3, 12, 4, 5, 6]);
}

/// Runs `count` loads of `pages` with an hour between them. Returns the milliseconds that requests
/// have waited when one is given up.
fn race(count: u32, pages: u32, load_ms: u64, compute_ms: u64) -> Option<u64> {
    let (mut now, mut waited) = (Instant::now(), 0);
    let mut loads = Loads::new(now);
    for _ in 0..count {
        now += Duration::from_secs(3600);
        loads.push(blocks(0..pages), pages * Duration::from_millis(compute_ms), now);
        while let Some(piece) = loads.next(1) {
            for _ in 0..load_ms {
                (now, waited) = (now + Duration::from_millis(1), waited + 1);
                if !loads.give_up_if_late(now).is_empty() {
                    assert!(!loads.claim(&piece, now) && loads.next(1).is_none());
                    return Some(waited);
                }
            }
            assert!(loads.claim(&piece, now));
        }
    }
    None
}

#[test]
fn loads_are_given_up_once_they_are_slower_than_computing() {
    // Loads, their pages, and the milliseconds that it takes to load and to compute a page.
    assert_eq!(race(3, 1000, 1, 1), None);
    assert_eq!(race(1, 1000, 10, 1), Some(566));
    // Short loads add up. Each uses 80 ms of the slack, so the seventh starts with 30.
    assert_eq!(race(1000, 10, 10, 1), Some(633));
    assert_eq!(race(1000, 1, 5, 0), None); // but not their latency
    assert_eq!(race(1, 10, 2000, 3000), None); // a slow model has patience
    assert_eq!(race(1, 10, 60_000, 100_000), Some(10_000)); // up to a limit
}

#[test]
fn a_good_past_does_not_make_a_short_load_wait_long() {
    let now = Instant::now();
    let mut loads = Loads::new(now);
    loads.push(blocks(0..1), SLACK_MAX, now);
    let piece = loads.next(1).unwrap();
    assert!(loads.claim(&piece, now));
    loads.push(blocks(1..2), LATENCY, now);
    assert_eq!(loads.give_up_if_late(now + SLACK_KEPT_MAX), [PageId(1)].into());
}

#[test]
fn a_piece_that_was_given_up_cannot_write_pages_that_are_being_loaded_anew() {
    let now = Instant::now();
    let (mut loads, later) = (Loads::new(now), now + SLACK_MAX);
    loads.push(blocks(0..3), SLACK_MAX, now);
    let [claimed, hung] = [(); 2].map(|()| loads.next(1).unwrap());
    assert!(loads.claim(&claimed, now));
    assert_eq!(loads.give_up_if_late(later), [1, 2].map(PageId).into());

    loads.push(blocks(1..2), SLACK_MAX, later);
    let fresh = loads.next(1).unwrap();
    assert_eq!([&hung, &fresh].map(|piece| loads.claim(piece, later)), [false, true]);
}
