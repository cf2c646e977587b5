//! Stops planning steps, so that the cache or the device can be changed between two of them.

use super::DecodeFirstScheduler;

impl DecodeFirstScheduler {
    /// While it is frozen, no step is planned. Requests keep what they have, and can still arrive
    /// and be cancelled.
    pub fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }

    /// Whether it is frozen, and the steps and copies from before have ended.
    pub fn is_at_rest(&self) -> bool {
        self.is_frozen && self.is_idle()
    }

    /// Names pages for other weights from now on, and forgets the old ones. It must have no request.
    pub fn set_numerics_class(&mut self, numerics_class: String) {
        assert!(self.places.is_empty(), "a request would go on with other weights");
        self.numerics_class = numerics_class;
        self.pool.routes = self.pool.routes.emptied();
        self.reset_cache();
    }

    /// Takes the slots and pages of all running sequences. It must be at rest.
    pub fn preempt_all(&mut self) {
        assert!(self.in_flight.is_empty(), "a step still uses the pool");
        for slot in self.slots.order().to_vec() {
            self.preempt(slot);
        }
    }

    /// Evicts every block of the pool that nothing holds. The tiers keep what they have.
    pub fn empty_pool(&mut self) {
        self.pool.evict_all();
        self.has_unreported_losses = true;
    }

    /// The same, and every block of every tier. A tier deletes them with its next save.
    pub fn reset_cache(&mut self) {
        self.empty_pool();
        self.pool.empty_tiers();
    }
}
