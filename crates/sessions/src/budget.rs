//! The byte budget, which holds exactly across gateways.
//!
//! One counter would make every commit in the cluster conflict with every other. So the budget is
//! split over accounts, and a transaction that changes what is stored also changes one account.
//! Only when that one has used up its share is the free space dealt out again, in a transaction over
//! all of them.

use prost::Message;

use crate::kv::Txn;
use crate::record::{FIRST_FORMAT, Record};
use crate::stored::Account;
use crate::{Error, Store};

/// Part of the stored format, as is [`account_of`].
const ACCOUNTS: u32 = 32;

/// The account that a session is charged in.
pub fn account_of(path: &str) -> u32 {
    u32::from(blake3::hash(path.as_bytes()).as_bytes()[0]) % ACCOUNTS
}

/// Replaces a charge of `old` bytes by one of `new`.
#[derive(Clone, Copy)]
pub struct Charge {
    pub account: u32,
    pub old: u64,
    pub new: u64,
}

/// A damaged record may hold any number, which must not wrap round to a small one.
fn total(accounts: &[Record<Account>]) -> u64 {
    accounts.iter().map(|account| account.value.used).fold(0, u64::saturating_add)
}

impl Store {
    /// Adds `charge` to `txn`. One that adds no bytes is never refused.
    pub(crate) async fn charge(&self, txn: Txn, charge: Charge) -> Result<Txn, Error> {
        let Charge { account: index, old, new } = charge;
        let budget = self.settings.budget;
        let mut own = self.accounts([index]).await?.remove(0);
        own.value.used = own.value.used.saturating_sub(old).saturating_add(new);
        if new <= old || (own.value.budget == budget && own.value.used <= own.value.allowed) {
            return Ok(self.put_account(txn, index, own));
        }

        let mut all = self.accounts(0..ACCOUNTS).await?;
        let own = &mut all[index as usize];
        own.value.used = own.value.used.saturating_sub(old).saturating_add(new);
        let used = total(&all);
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
        Ok(total(&self.accounts(0..ACCOUNTS).await?))
    }

    async fn accounts(
        &self,
        indices: impl IntoIterator<Item = u32>,
    ) -> Result<Vec<Record<Account>>, Error> {
        let keys: Vec<_> = indices.into_iter().map(|index| self.keys.account(index)).collect();
        let entries = self.kv.get(&keys).await?;
        let decode =
            |entry: &Option<_>| entry.as_ref().map_or(Ok(Record::default()), Record::decode);
        entries.iter().map(decode).collect()
    }

    fn put_account(&self, txn: Txn, index: u32, account: Record<Account>) -> Txn {
        let key = self.keys.account(index);
        let value = Account { version: FIRST_FORMAT, ..account.value }.encode_to_vec();
        txn.when(key.clone(), account.revision).put(key, value)
    }
}
