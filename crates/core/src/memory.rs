//! A limit on the memory that many holders take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Once it is used up, it refuses only those who ask for more than an equal share. So a few large
/// holders cannot lock out the small ones, and the total may pass the limit by what those hold.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
    holders: AtomicUsize,
}

/// One holder's bytes, which are given back when it is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into(), holders: 0.into() })
    }

    /// A new holder, with no bytes yet.
    pub fn charge(self: &Arc<Self>) -> Charge {
        self.holders.fetch_add(1, Relaxed);
        Charge { budget: self.clone(), bytes: 0 }
    }

    pub fn is_half_used(&self) -> bool {
        self.used.load(Relaxed) >= self.limit / 2
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A refusal changes nothing.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let MemoryBudget { limit, used, holders } = &*self.budget;
        let is_within_share = bytes <= limit / holders.load(Relaxed);
        let resize =
            |used| Some(used - self.bytes + bytes).filter(|it| it <= limit || is_within_share);
        let is_granted = used.try_update(Relaxed, Relaxed, resize).is_ok();
        if is_granted {
            self.bytes = bytes;
        }
        is_granted
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
        self.budget.holders.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_refuses_only_those_beyond_their_share() {
        let budget = MemoryBudget::new(100);
        let (mut large, mut small) = (budget.charge(), budget.charge());
        assert!(large.try_resize(100) && small.try_resize(50));
        assert!(!small.try_resize(51) && !large.try_resize(100));
        drop(large);
        assert!(small.try_resize(100) && !small.try_resize(101));
    }
}
