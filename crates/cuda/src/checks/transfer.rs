//! Pages copied in and out of a pool, against plain reads of it.

use std::{sync::Arc, thread};

use baton_core::PageId;
use baton_engine::PageStore;

use super::{NAN_BYTE, poisoned, rig};
use crate::{
    pool::Pool,
    transfer::{Pages, Store},
};

const LAYER_BYTES: usize = 64 << 10;

/// Four threads each import three scattered pages, the pool's first and last among them.
fn check(layers: usize, pages: usize) {
    let rig = rig(false);
    let buffer = Arc::new(poisoned(&rig, layers * pages * LAYER_BYTES));
    rig.stream.wait().unwrap();
    let pool = Pool { buffer, layers, pages, page_bytes: LAYER_BYTES };
    let store = Store::new(rig.stream.gpu(), Pages::of(&pool)).unwrap();
    store.prepare(2, 3).unwrap();
    let ids = |part: usize| [pages - 1 - part, part, 8 + 2 * part].map(|id| PageId(id as u32));
    let bytes = |part: usize| -> Vec<u8> {
        (0..3 * layers * LAYER_BYTES).map(|at| ((at + 50 * part) % 251) as u8).collect()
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
        let offsets = (0..layers).map(|layer| pool.offset(layer, page as usize));
        offsets
            .flat_map(|at| pool.buffer.read::<u8>(&rig.stream, at, LAYER_BYTES).unwrap())
            .collect()
    };
    for part in 0..4 {
        assert!(ids(part).map(read).concat() == bytes(part));
        assert!(read(PageId(9 + 2 * part as u32)).iter().all(|&byte| byte == NAN_BYTE));
    }
}

#[test]
fn pages_land_in_every_layer_and_nowhere_else() {
    check(3, 32);
}

#[test]
fn layers_may_be_further_apart_than_a_strided_copy_reaches() {
    check(2, (2 << 30) / LAYER_BYTES + 1);
}
