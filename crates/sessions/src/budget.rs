//! The byte budget, which holds exactly across gateways.
//!
//! One counter would make every commit in the cluster conflict with every other. So the budget is
//! split over accounts, and a transaction that changes what is stored also changes one account.
//! Only when that one has used up its share is the free space dealt out again, in a transaction over
//! all of them.

use prost::Message;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::keys::tenant_of;
use crate::kv::Txn;
use crate::record::{FIRST_FORMAT, Record};
use crate::stored::Account;
use crate::{Error, Store};

/// Part of the stored format, as is [`account_of`].
pub const ACCOUNTS: u32 = 32;

/// The account that a session is charged in.
pub fn account_of(path: &str) -> u32 {
    u32::from(blake3::hash(path.as_bytes()).as_bytes()[0]) % ACCOUNTS
}

/// Replaces a charge of `old` bytes by one of `new`.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    /// Percent-encoded.
    pub tenant: &'a str,
    pub account: u32,
    pub old: u64,
    pub new: u64,
}

impl<'a> Charge<'a> {
    /// For the session at `path`.
    pub fn of(path: &'a str, old: u64, new: u64) -> Self {
        Self { tenant: tenant_of(path), account: account_of(path), old, new }
    }

    /// What a counter of `used` bytes holds after this charge.
    pub fn applied_to(self, used: u64) -> u64 {
        used.saturating_sub(self.old).saturating_add(self.new)
    }
}

/// Lets one process write to each account once at a time. Otherwise all but one of a burst's writes
/// to an account would fail and start over, again and again, while the store takes its time.
#[derive(Default)]
pub struct AccountQueues([Mutex<Option<Outage>>; ACCOUNTS as usize]);

/// The last time that a write could not reach the store.
struct Outage {
    at: Instant,
    cause: String,
}

impl AccountQueues {
    /// Runs `write` after those that came before it. If one of them could not reach the store, this
    /// one fails too, so that their timeouts do not add up.
    pub async fn run<T>(
        &self,
        account: u32,
        write: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let queued_at = Instant::now();
        let mut last = self.0[(account % ACCOUNTS) as usize].lock().await;
        if let Some(outage) = last.as_ref().filter(|outage| outage.at > queued_at) {
            return Err(Error::Unavailable(outage.cause.clone()));
        }
        write.await.inspect_err(|error| {
            if let Error::Unavailable(cause) | Error::OutcomeUnknown(cause) = error {
                *last = Some(Outage { at: Instant::now(), cause: cause.clone() });
            }
        })
    }
}

/// A damaged record may hold any number, which must not wrap round to a small one.
pub fn total<T>(records: &[Record<T>], used: impl Fn(&T) -> u64) -> u64 {
    records.iter().map(|record| used(&record.value)).fold(0, u64::saturating_add)
}

impl Store {
    /// Adds `charge` to `txn`. One that adds no bytes is never refused.
    pub(crate) async fn charge(&self, txn: Txn, charge: Charge<'_>) -> Result<Txn, Error> {
        let (account, tenant) =
            tokio::join!(self.charge_account(txn, charge), self.charge_tenant(charge));
        Ok(Txn { adds_bytes: charge.new > charge.old, ..account?.and(tenant?) })
    }

    async fn charge_account(&self, txn: Txn, charge: Charge<'_>) -> Result<Txn, Error> {
        let Charge { account: index, old, new, .. } = charge;
        let budget = self.settings.budget;
        let mut own = self.accounts([index]).await?.remove(0);
        own.value.used = charge.applied_to(own.value.used);
        if new <= old || (own.value.budget == budget && own.value.used <= own.value.allowed) {
            return Ok(self.put_account(txn, index, own));
        }

        let mut all = self.accounts(0..ACCOUNTS).await?;
        let own = &mut all[index as usize];
        own.value.used = charge.applied_to(own.value.used);
        let used = total(&all, |account| account.used);
        let free =
            budget.checked_sub(used).ok_or(Error::BudgetSpent { needed: new - old, budget })?;
        Ok((0..).zip(all).fold(txn, |txn, (index, mut account)| {
            account.value.allowed = account.value.used + free / u64::from(ACCOUNTS);
            account.value.budget = budget;
            self.put_account(txn, index, account)
        }))
    }

    /// The bytes that count against the budget.
    pub async fn used_bytes(&self) -> Result<u64, Error> {
        Ok(total(&self.accounts(0..ACCOUNTS).await?, |account| account.used))
    }

    async fn accounts(
        &self,
        indices: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<Record<Account>>, Error> {
        let keys: Vec<_> = indices.into_iter().map(|index| self.keys.account(index)).collect();
        self.records(&keys).await
    }

    fn put_account(&self, txn: Txn, index: u32, account: Record<Account>) -> Txn {
        let key = self.keys.account(index);
        let value = Account { version: FIRST_FORMAT, ..account.value }.encode_to_vec();
        txn.when(key.clone(), account.revision).put(key, value)
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::yield_now;

    use super::*;

    #[tokio::test]
    async fn writes_that_wait_behind_an_outage_fail_with_it_and_later_ones_try_again() {
        let queues = AccountQueues::default();
        let lost = async {
            yield_now().await;
            Err::<(), _>(Error::OutcomeUnknown("silence".into()))
        };
        let write = async |account| queues.run(account, async { Ok(()) }).await;
        let (_, behind, beside) = tokio::join!(queues.run(0, lost), write(0), write(1));
        assert_eq!((behind, beside), (Err(Error::Unavailable("silence".into())), Ok(())));
        assert_eq!(write(0).await, Ok(()));
    }
}
