//! Whose a request is, and how much that party may ask.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::Error;
use crate::sync::lock;

/// Has the requests that come with no named key.
const DEFAULT_TENANT: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    /// Scopes sessions and the prefix cache.
    pub name: String,
    /// A request that asks for a lower, and so more urgent, `priority` gets this one.
    pub priority_ceiling: i32,
    /// Answers under way on one gateway, among all tenants of this name.
    pub max_concurrent_requests: u32,
}

impl Default for Tenant {
    fn default() -> Self {
        let name = DEFAULT_TENANT.to_owned();
        Self { name, priority_ceiling: i32::MIN, max_concurrent_requests: u32::MAX }
    }
}

/// The answers under way, by their tenant's name.
#[derive(Default)]
pub struct ConcurrencyLimits(Mutex<HashMap<String, u32>>);

impl ConcurrencyLimits {
    pub fn acquire(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<ConcurrencyPermit, Error> {
        let (mut taken, limit) = (self.taken(), tenant.max_concurrent_requests);
        if taken.get(&tenant.name).copied().unwrap_or(0) >= limit {
            return Err(Error::TenantLimit(limit));
        }
        *taken.entry(tenant.name.clone()).or_default() += 1;
        Ok(ConcurrencyPermit { limits: self.clone(), tenant: tenant.clone() })
    }

    fn taken(&self) -> MutexGuard<'_, HashMap<String, u32>> {
        lock(&self.0)
    }
}

/// Counts against its tenant's limit until it is dropped.
pub struct ConcurrencyPermit {
    limits: Arc<ConcurrencyLimits>,
    tenant: Arc<Tenant>,
}

impl Drop for ConcurrencyPermit {
    fn drop(&mut self) {
        let (mut taken, name) = (self.limits.taken(), &self.tenant.name);
        match taken.get_mut(name) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(taken.remove(name)),
        }
    }
}
