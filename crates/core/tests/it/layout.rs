use baton_core::CacheKind::{self, Full, Window};
use baton_core::{CacheLayer, CacheLayout, GroupId, LayerPlace};

const KIB: usize = 1024;

/// Every `period`th layer is full, and the others have a window.
fn interleaved(count: usize, period: usize, window_kib: usize, full_kib: usize) -> Vec<CacheLayer> {
    let layer = |at: usize| match at.is_multiple_of(period) {
        true => CacheLayer { kind: Full, page_bytes: full_kib * KIB },
        false => CacheLayer { kind: Window(1024), page_bytes: window_kib * KIB },
    };
    (1..=count).map(layer).collect()
}

/// Each layer must lie within a plane of a group of its kind, aligned, and clear of the others.
#[track_caller]
fn check(layers: &[CacheLayer], planes: usize, groups: &[(CacheKind, usize)]) {
    let layout = CacheLayout::new(layers);
    let groups: Vec<_> = groups.iter().flat_map(|&(kind, count)| vec![kind; count]).collect();
    assert_eq!((layout.planes, &layout.groups), (planes, &groups));
    let mut spans = Vec::new();
    for (layer, place) in layers.iter().zip(&layout.layers) {
        assert_eq!(layout.groups[place.group.0 as usize], layer.kind);
        assert!(place.plane < planes && place.offset.is_multiple_of(layer.page_bytes));
        assert!(place.offset + layer.page_bytes <= layout.plane_bytes);
        let page = place.group.0 as usize * layout.page_bytes();
        let start = page + place.plane * layout.plane_bytes + place.offset;
        spans.push((start, start + layer.page_bytes));
    }
    spans.sort();
    assert!(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "two layers overlap");
}

#[test]
fn like_layers_make_one_group_with_a_plane_each() {
    for kind in [Full, Window(4096)] {
        let layout = CacheLayout::new(&[CacheLayer { kind, page_bytes: 64 * KIB }; 32]);
        let place = |plane| LayerPlace { group: GroupId(0), plane, offset: 0, interleave: 1 };
        assert_eq!(layout.layers, (0..32).map(place).collect::<Vec<_>>());
        assert_eq!((layout.page_bytes(), layout.groups), (2048 * KIB, vec![kind]));
    }
}

#[test]
fn mixed_layers_make_few_groups_that_waste_little() {
    let window = Window(1024);
    // Gemma 4 31B, 26B-A4B and E2B
    check(&interleaved(60, 6, 256, 128), 5, &[(Full, 1), (window, 10)]);
    check(&interleaved(30, 6, 128, 64), 3, &[(Full, 1), (window, 9)]);
    check(&interleaved(15, 5, 16, 32), 3, &[(Full, 1), (window, 2)]);
    // Gemma 3 27B and OLMo 3 7B
    check(&interleaved(62, 6, 128, 128), 5, &[(Full, 2), (window, 11)]);
    check(&interleaved(32, 4, 256, 256), 8, &[(Full, 1), (window, 3)]);
    // Sizes that do not divide each other, and two windows
    let odd = [(Window(64), 3), (Full, 7), (Window(64), 2), (Window(8), 2), (Window(64), 2)];
    let odd = odd.map(|(kind, page_bytes)| CacheLayer { kind, page_bytes });
    check(&odd, 1, &[(Full, 1), (Window(8), 1), (Window(64), 2)]);
}
