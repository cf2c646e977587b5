//! Walking the records below a prefix. Those that this release cannot read are passed over.

use std::ops::Range;

use prost::Message;

use crate::kv::below;
use crate::record::Record;
use crate::{Error, Store};

const RECORDS_PER_READ: usize = 1000;

pub struct Scan {
    prefix: String,
    left: Range<String>,
}

impl Scan {
    pub fn new(prefix: &str) -> Self {
        Self { left: below(prefix), prefix: prefix.to_owned() }
    }

    /// The records of the next page, each with its key less the prefix.
    pub async fn next<T: Message + Default>(
        &mut self,
        store: &Store,
    ) -> Result<Option<Vec<(String, Record<T>)>>, Error> {
        let page = store.kv.range(self.left.clone(), RECORDS_PER_READ).await?;
        let Some(last) = page.last() else { return Ok(None) };
        self.left.start = format!("{}\0", last.key);
        let records = page.iter().filter_map(|entry| {
            Some((entry.key.strip_prefix(&self.prefix)?.to_owned(), Record::decode(entry).ok()?))
        });
        Ok(Some(records.collect()))
    }
}

impl Store {
    /// Calls `visit` with each record below `prefix`, and its key less the prefix.
    pub(crate) async fn for_each<T: Message + Default>(
        &self,
        prefix: &str,
        mut visit: impl FnMut(&str, Record<T>),
    ) -> Result<(), Error> {
        let mut scan = Scan::new(prefix);
        while let Some(page) = scan.next(self).await? {
            page.into_iter().for_each(|(name, record)| visit(&name, record));
        }
        Ok(())
    }
}
