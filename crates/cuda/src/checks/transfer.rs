//! Pages copied in and out of a pool, against plain reads of it.

use std::{sync::Arc, thread};

use baton_core::{PageId, PlaneSlice};
use baton_engine::PageStore;

use super::{NAN_BYTE, poisoned, rig};
use crate::{
    cache::{Checksum, Pages, Pool, Store},
    rig::random_bytes,
    runtime::Buffer,
};

const PLANE_BYTES: usize = 64 << 10;

fn through_lanes(store: &Store, ids: &[PageId], bytes: &[u8]) -> Vec<u8> {
    store.import(ids, bytes).unwrap();
    (*store.export(ids).unwrap()).as_ref().to_vec()
}

fn through_host_pages(store: &Store, ids: &[PageId], bytes: &[u8]) -> Vec<u8> {
    let [mut from, mut to] = [(); 2].map(|()| store.allocate(ids.len()).unwrap());
    from.reverse();
    for (page, bytes) in from.iter_mut().zip(bytes.chunks(store.layout().page_bytes())) {
        page.copy_from_slice(bytes);
    }
    store.import_from(&Vec::from_iter(ids.iter().copied().zip(&from))).unwrap();
    store.export_to(ids, &mut to).unwrap();
    to.iter().flat_map(|page| page.to_vec()).collect()
}

/// Four threads each import three scattered pages, the pool's first and last among them. Two of them
/// use memory as the host tier has it.
fn check(planes: usize, pages: usize) {
    let rig = rig(false);
    let buffer = Arc::new(poisoned(&rig, planes * pages * PLANE_BYTES));
    rig.stream.wait().unwrap();
    let slice = PlaneSlice::whole(PLANE_BYTES);
    let pool = Pool { buffer, planes, pages, plane_bytes: PLANE_BYTES, slice };
    let store = Store::new(vec![Pages::of(&pool).into()], Checksum::new(&rig.loader)).unwrap();
    store.prepare(2, 3).unwrap();
    let ids = |part: usize| [pages - 1 - part, part, 8 + 2 * part].map(|id| PageId(id as u32));
    let bytes = |part: usize| -> Vec<u8> {
        (0..3 * planes * PLANE_BYTES).map(|at| ((at + 50 * part) % 251) as u8).collect()
    };
    thread::scope(|scope| {
        for part in 0..4 {
            let (store, ids, bytes) = (&store, ids(part), bytes(part));
            scope.spawn(move || {
                let round_trip = if part < 2 { through_lanes } else { through_host_pages };
                assert!(round_trip(store, &ids, &bytes) == bytes);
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

fn checksum_reference(words: &[u64]) -> u64 {
    let hash = |(&word, index): (&u64, u64)| {
        let x = word.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    words.iter().zip(1..).map(hash).fold(0, u64::wrapping_add)
}

#[test]
fn a_checksum_covers_its_bytes_and_their_order() {
    let rig = rig(false);
    let (checksum, sum) = (Checksum::new(&rig.loader), poisoned(&rig, size_of::<u64>()));
    let of = |words: &[u64]| {
        let buffer = Buffer::holding(&rig.stream, &[words, &[7, 7]].concat()).unwrap();
        checksum.of(&rig.stream, &buffer, size_of_val(words), &sum).unwrap()
    };
    for count in [2, 1002, 3_000_006] {
        let bytes = random_bytes(1, 8 * count);
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        assert_eq!(of(&words), checksum_reference(&words));
        let (mut flipped, mut swapped) = (words.clone(), words.clone());
        flipped[count - 1] ^= 1 << 63;
        swapped.swap(0, count - 1);
        assert!(![of(&flipped), of(&swapped)].contains(&of(&words)));
    }
}
