//! A search over counts, where no slice is at hand for `partition_point`.

/// The largest count below `too_many` that `holds`, or zero. All below one that holds must hold too.
pub(super) fn largest_below(mut too_many: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut largest = 0;
    while too_many - largest > 1 {
        let count = largest.midpoint(too_many);
        if holds(count) {
            largest = count;
        } else {
            too_many = count;
        }
    }
    largest
}
