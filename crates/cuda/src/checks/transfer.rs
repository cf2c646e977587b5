//! Pages copied in and out of a pool, against plain reads of it.

use std::{sync::Arc, thread};

use baton_core::PageId;
use baton_engine::PageStore;

use super::{NAN_BYTE, poisoned, rig};
use crate::cache::{Pages, Pool, Store};

const PLANE_BYTES: usize = 64 << 10;

/// Four threads each import three scattered pages, the pool's first and last among them.
fn check(planes: usize, pages: usize) {
    let rig = rig(false);
    let buffer = Arc::new(poisoned(&rig, planes * pages * PLANE_BYTES));
    rig.stream.wait().unwrap();
    let pool = Pool { buffer, planes, pages, plane_bytes: PLANE_BYTES };
    let store = Store::new(rig.stream.gpu(), Pages::of(&pool)).unwrap();
    store.prepare(2, 3).unwrap();
    let ids = |part: usize| [pages - 1 - part, part, 8 + 2 * part].map(|id| PageId(id as u32));
    let bytes = |part: usize| -> Vec<u8> {
        (0..3 * planes * PLANE_BYTES).map(|at| ((at + 50 * part) % 251) as u8).collect()
    };
    thread::scope(|scope| {
        for part in 0..4 {
            let (store, ids, bytes) = (&store, ids(part), bytes(part));
            scope.spawn(move || {
                store.import(&ids, &bytes).unwrap();
                assert!((*store.export(&ids).unwrap()).as_ref() == bytes);
            });
        }
    });

    let read = |PageId(page)| -> Vec<u8> {
        let offsets = (0..planes).map(|plane| pool.offset(plane, page as usize));
        offsets
            .flat_map(|at| pool.buffer.read::<u8>(&rig.stream, at, PLANE_BYTES).unwrap())
            .collect()
    };
    for part in 0..4 {
        assert!(ids(part).map(read).concat() == bytes(part));
        assert!(read(PageId(9 + 2 * part as u32)).iter().all(|&byte| byte == NAN_BYTE));
    }
}

#[test]
fn pages_land_in_every_plane_and_nowhere_else() {
    check(3, 32);
}

#[test]
fn planes_may_be_further_apart_than_a_strided_copy_reaches() {
    check(2, (2 << 30) / PLANE_BYTES + 1);
}
