//! Removing idle sessions, expired responses, and the drafts of writers that died.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::kv::{ABSENT, Txn};
use crate::record::{Record, age};
use crate::scan::Scan;
use crate::stored::{Draft, Head};
use crate::{Error, Store};

/// Far longer than it takes to write the largest session.
const DRAFT_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// Sweeps are a session's time to live apart, but within this range. It begins at the shortest
/// lease that etcd grants.
const INTERVAL: Range<Duration> = Duration::from_secs(2)..Duration::from_secs(60);

impl Store {
    /// Sweeps from time to time. Of all that share a store, one sweeps in each interval.
    pub async fn keep_swept(self: Arc<Self>) -> Infallible {
        let interval = self.settings.ttl.clamp(INTERVAL.start, INTERVAL.end);
        // The store may come from a release that kept no usage. If this fails, a sweep will do it.
        self.recount_usage().await.ok();
        let mut last_error = None;
        loop {
            tokio::time::sleep(interval).await;
            let error = self.sweep_unless_swept(interval).await.err();
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(%error, "cannot delete expired sessions");
            }
            last_error = error;
        }
    }

    async fn sweep_unless_swept(&self, within: Duration) -> Result<(), Error> {
        if self.kv.get(&[self.keys.sweeper()]).await?[0].is_some() {
            return Ok(());
        }
        let (key, lease) = (self.keys.sweeper(), self.kv.grant(within).await?);
        match self.kv.txn(&Txn::default().when(key.clone(), ABSENT).mark(key, lease)).await? {
            Some(_) => self.sweep(SystemTime::now()).await,
            None => Ok(()),
        }
    }

    /// Removes what has expired by `now`. Records that this release cannot read are left alone.
    pub async fn sweep(&self, now: SystemTime) -> Result<(), Error> {
        let mut heads = Scan::new(&self.keys.head(""));
        let (mut ended, mut parents) = (Vec::new(), HashSet::new());
        while let Some(page) = heads.next::<Head>(self).await? {
            for (path, Record { value: head, .. }) in page {
                parents.extend(head.parent().map(str::to_owned));
                match head.response {
                    Some(_) if self.has_ended(&head, now) => ended.push((path, head.log)),
                    None if self.has_expired(&head, now) => drop(self.state(&path, now).await?),
                    _ => {}
                }
            }
        }
        // A parent goes with its last child.
        for (path, _) in ended.into_iter().filter(|(_, id)| !parents.contains(id)) {
            self.remove_ended(path, now).await?;
        }
        let mut drafts = Scan::new(&self.keys.draft(""));
        while let Some(page) = drafts.next::<Draft>(self).await? {
            for (log, draft) in page {
                if age(draft.value.started_at_ms, now) >= DRAFT_LIFETIME {
                    self.drop_draft(&log, &draft).await?;
                }
            }
        }
        self.recount_usage().await
    }
}
