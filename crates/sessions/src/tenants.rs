//! What admins see of each tenant's sessions, and how they free them.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;

use crate::keys::tenant_of;
use crate::record::Record;
use crate::scan::Scan;
use crate::stored::Head;
use crate::{Error, SessionKey, Store};

/// More would mostly conflict with each other over the accounts.
const CLOSES_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TenantSessions {
    pub count: u64,
    /// What they count against the budget.
    pub bytes: u64,
}

impl Store {
    /// Every tenant that has a session, by its name. A stored response counts as one.
    pub async fn tenants(&self) -> Result<BTreeMap<String, TenantSessions>, Error> {
        let mut tenants = BTreeMap::<String, TenantSessions>::new();
        self.for_each(&self.keys.head(""), |path, head: Record<Head>| {
            let name = percent_decode_str(tenant_of(path)).decode_utf8_lossy();
            let sessions = tenants.entry(name.into_owned()).or_default();
            sessions.count += 1;
            sessions.bytes = sessions.bytes.saturating_add(head.value.bytes);
        })
        .await?;
        Ok(tenants)
    }

    /// Closes each session of `tenant`, deletes its responses, and returns how many of both there
    /// were. After an error some may be gone.
    pub async fn close_all_of(&self, tenant: &str) -> Result<u64, Error> {
        let stem = &SessionKey::new(tenant, "").to_string();
        let (mut heads, mut closed) = (Scan::new(&self.keys.head(stem)), 0);
        while let Some(page) = heads.next::<Head>(self).await? {
            let close = |(id, head): (String, Record<Head>)| async move {
                let path = format!("{stem}{id}");
                match head.value.response {
                    Some(_) => self.delete_response(path).await,
                    None => self.interrupt(&path, None).await,
                }
            };
            let mut closes = stream::iter(page).map(close).buffer_unordered(CLOSES_AT_ONCE);
            while let Some(existed) = closes.try_next().await? {
                closed += u64::from(existed);
            }
        }
        Ok(closed)
    }
}
