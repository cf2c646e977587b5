//! Removing idle sessions, and the drafts of writers that died.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prost::Message;

use crate::kv::{ABSENT, Txn, below};
use crate::record::{Record, age};
use crate::stored::{Draft, Head};
use crate::{Error, Store};

/// Far longer than it takes to write the largest session.
const DRAFT_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// Sweeps are a session's time to live apart, but within this range. It begins at the shortest
/// lease that etcd grants.
const INTERVAL: Range<Duration> = Duration::from_secs(2)..Duration::from_secs(60);
const RECORDS_PER_READ: usize = 1000;

impl Store {
    /// Sweeps from time to time. Of all that share a store, one sweeps in each interval.
    pub async fn keep_swept(self: Arc<Self>) -> Infallible {
        let interval = self.settings.ttl.clamp(INTERVAL.start, INTERVAL.end);
        loop {
            tokio::time::sleep(interval).await;
            if let Err(error) = self.sweep_unless_swept(interval).await {
                tracing::warn!(%error, "cannot delete expired sessions");
            }
        }
    }

    async fn sweep_unless_swept(&self, within: Duration) -> Result<(), Error> {
        let (key, lease) = (self.keys.sweeper(), self.kv.grant(within).await?);
        match self.kv.txn(&Txn::default().when(key.clone(), ABSENT).mark(key, lease)).await? {
            Some(_) => self.sweep(SystemTime::now()).await,
            None => Ok(()),
        }
    }

    /// Removes what has expired by `now`. Records that this release cannot read are left alone.
    pub async fn sweep(&self, now: SystemTime) -> Result<(), Error> {
        let is_idle = |head: &Head| self.has_expired(head, now);
        let mut heads = Scan::new(self.keys.head(""));
        while let Some(page) = heads.next(self, is_idle).await? {
            for (path, _) in page {
                self.state(&path, now).await?;
            }
        }
        let is_orphan = |draft: &Draft| age(draft.started_at_ms, now) >= DRAFT_LIFETIME;
        let mut drafts = Scan::new(self.keys.draft(""));
        while let Some(page) = drafts.next(self, is_orphan).await? {
            for (log, draft) in page {
                self.drop_draft(&log, &draft).await?;
            }
        }
        Ok(())
    }
}

/// Walks the records below a prefix, a page at a time.
struct Scan {
    prefix: String,
    left: Range<String>,
}

impl Scan {
    fn new(prefix: String) -> Self {
        Self { left: below(&prefix), prefix }
    }

    /// The `wanted` records of the next page, each with its key less the prefix.
    async fn next<T: Message + Default>(
        &mut self,
        store: &Store,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<Option<Vec<(String, Record<T>)>>, Error> {
        let page = store.kv.range(self.left.clone(), RECORDS_PER_READ).await?;
        let Some(last) = page.last() else { return Ok(None) };
        self.left.start = format!("{}\0", last.key);
        let records = page.iter().filter_map(|entry| {
            let record = Record::decode(entry).ok().filter(|record| wanted(&record.value))?;
            Some((entry.key.strip_prefix(&self.prefix)?.to_owned(), record))
        });
        Ok(Some(records.collect()))
    }
}
