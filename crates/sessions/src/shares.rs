//! Each tenant's share of the budget.
//!
//! Stored turns cannot be taken back for a tenant that comes later, so room has to be left for it.
//! A tenant may grow until it holds as much as is still free. One alone gets half of the budget, and
//! `n` that all keep asking settle at `1 / (n + 1)` each. A tenant's usage is split by account, like
//! the budget and for the same reason.

use std::collections::BTreeMap;

use prost::Message;

use crate::budget::{ACCOUNTS, Charge, account_of, total};
use crate::keys::tenant_of;
use crate::kv::{Op, Revision, Txn};
use crate::record::{FIRST_FORMAT, Record};
use crate::stored::{Draft, Head, Usage};
use crate::{Error, Store};

/// A charge that would fit this many times over may race with the tenant's others, of which each
/// account admits one at a time.
const RACING_CHARGES: u64 = 2 * ACCOUNTS as u64;

impl Store {
    /// The tenant's side of a charge.
    pub(crate) async fn charge_tenant(&self, charge: Charge<'_>) -> Result<Txn, Error> {
        let key = self.keys.usage(charge.tenant, charge.account);
        let put = |own: &Record<Usage>| {
            put_usage(key.clone(), own.revision, charge.applied_to(own.value.used))
        };
        let needed = charge.new.saturating_sub(charge.old);
        if needed == 0 || !self.settings.is_shared {
            return Ok(put(&self.records(std::slice::from_ref(&key)).await?[0]));
        }

        let keys = Vec::from_iter((0..ACCOUNTS).map(|index| self.keys.usage(charge.tenant, index)));
        // The transaction guards only the first read, so the second must be no older.
        let all = self.records::<Usage>(&keys).await?;
        let used = self.used_bytes().await?;
        let (held, budget) = (total(&all, |usage| usage.used), self.settings.budget);
        // Each byte that the tenant adds is also one less that is free.
        let room = budget.saturating_sub(used).saturating_sub(held) / 2;
        if needed > room {
            return Err(Error::ShareSpent { held, needed, budget });
        }
        let txn = put(&all[charge.account as usize]);
        if needed <= room / RACING_CHARGES {
            return Ok(txn);
        }
        Ok(keys.into_iter().zip(all).fold(txn, |txn, (key, usage)| txn.when(key, usage.revision)))
    }

    /// Makes each tenant's usage what its heads and drafts add up to. One that changes meanwhile is
    /// left for the next time.
    pub(crate) async fn recount_usage(&self) -> Result<(), Error> {
        let mut usages = BTreeMap::<String, (Record<Usage>, u64)>::new();
        let prefix = self.keys.usages();
        self.for_each(&prefix, |name, usage| {
            usages.insert(format!("{prefix}{name}"), (usage, 0));
        })
        .await?;
        let mut count = |tenant: &str, account, bytes| {
            let (_, counted) = usages.entry(self.keys.usage(tenant, account)).or_default();
            *counted = counted.saturating_add(bytes);
        };
        self.for_each(&self.keys.head(""), |path, head: Record<Head>| {
            count(tenant_of(path), account_of(path), head.value.bytes);
        })
        .await?;
        self.for_each(&self.keys.draft(""), |_, draft: Record<Draft>| {
            count(&draft.value.tenant, draft.value.account, draft.value.bytes);
        })
        .await?;

        for (key, (usage, counted)) in usages {
            if usage.value.used != counted {
                self.kv.txn(&put_usage(key, usage.revision, counted)).await?;
            }
        }
        Ok(())
    }
}

/// A tenant that holds nothing leaves no record.
fn put_usage(key: String, revision: Revision, used: u64) -> Txn {
    let txn = Txn::default().when(key.clone(), revision);
    match used {
        0 => txn.then(Op::Delete(key)),
        _ => txn.put(key, Usage { version: FIRST_FORMAT, used }.encode_to_vec()),
    }
}
