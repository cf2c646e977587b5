//! The places that sequences hold on a model's instances.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    pub instance: usize,
    pub row: usize,
}

pub struct Slots {
    per_instance: usize,
    instances: Vec<Instance>,
}

#[derive(Clone, Default)]
struct Instance {
    is_open: bool,
    taken: usize,
    /// The rows that were taken once and are free again.
    released: BTreeSet<usize>,
}

impl Slots {
    /// Every instance begins closed.
    pub fn new(instances: usize, per_instance: usize) -> Self {
        Self { per_instance, instances: vec![Instance::default(); instances] }
    }

    pub fn set_open(&mut self, instance: usize, is_open: bool) {
        self.instances[instance].is_open = is_open;
    }

    /// The lowest free row of the emptiest open instance, which keeps batches short.
    pub fn take(&mut self) -> Option<Slot> {
        let open = self.instances.iter_mut().enumerate().filter(|(_, it)| it.is_open);
        let free = open.filter(|(_, it)| it.taken < self.per_instance);
        let (instance, emptiest) = free.min_by_key(|(_, it)| it.taken)?;
        let row = emptiest.released.pop_first().unwrap_or(emptiest.taken);
        emptiest.taken += 1;
        Some(Slot { instance, row })
    }

    pub fn release(&mut self, slot: Slot) {
        let instance = &mut self.instances[slot.instance];
        instance.taken -= 1;
        instance.released.insert(slot.row);
    }
}
