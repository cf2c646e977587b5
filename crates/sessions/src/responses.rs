//! Stored responses: a tree in which each holds only what it adds to the one that it follows.
//!
//! A response is written once. When it is deleted or expires, nobody can ask for it any more, but
//! it stays as long as it is part of another's history. Children of one parent write keys of their
//! own and compare none of each other's, so any number can be stored at once.

use std::ops::Range;
use std::time::SystemTime;

use prost::Message;

use crate::keys::response_beside;
use crate::kv::{Op, Revision, Txn, below, revision_of};
use crate::log::{CHUNK_BYTES, KEY_BYTES, Switch};
use crate::record::{IMAGES_FORMAT, RESPONSES_FORMAT, Record};
use crate::stored::{Ancestor, Head, Response};
use crate::writer::Conflicts;
use crate::{Error, Loaded, ResponseId, SESSION_BYTES_MAX, Store};

/// The ancestors that one head names. A chain is read in steps of this many, not one by one.
const ANCESTORS_MAX: usize = 32;
/// Stays below the 4 MiB that etcd's client accepts in the reply to a transaction.
const CHUNKS_PER_GET: usize = 48;

/// One tenant's responses. A read gives `None` for one that was deleted, has expired or never was.
#[derive(Clone, Copy)]
pub struct Responses<'a> {
    store: &'a Store,
    tenant: &'a str,
}

/// A response and all those before it, as they were read for a request that follows it.
pub struct Chain {
    /// The input and output of each, oldest first.
    pub items: Loaded,
    parent: ResponseId,
    revision: Revision,
    /// What the head of a child names.
    ancestors: Vec<Ancestor>,
}

/// The store does not look into the three parts.
pub struct NewResponse<'a> {
    pub id: ResponseId,
    pub follows: Option<&'a Chain>,
    pub input: &'a [u8],
    pub output: &'a [u8],
    pub body: &'a [u8],
    /// Whether its input or its history has any. Older releases then leave it alone.
    pub has_images: bool,
}

/// A response that has not ended.
struct Found {
    path: String,
    head: Record<Head>,
    response: Response,
}

impl Response {
    fn item_chunks(&self) -> u32 {
        self.input_chunks.saturating_add(self.output_chunks)
    }
}

impl Head {
    /// The id of the response that this one follows.
    pub(crate) fn parent(&self) -> Option<&str> {
        Some(&self.response.as_ref()?.ancestors.last()?.id)
    }
}

impl Responses<'_> {
    pub async fn put(self, new: NewResponse<'_>) -> Result<(), Error> {
        let inherited = new.follows.map_or(&[][..], |chain| &chain.items);
        if (inherited.len() + new.input.len() + new.output.len()) as u64 > SESSION_BYTES_MAX {
            return Err(Error::TooLarge);
        }
        if self.try_put(&new).await? {
            return Ok(());
        }
        // The parent was deleted while this response was computed, so it keeps the history itself.
        let input = &[inherited, new.input].concat();
        let is_stored = self.try_put(&NewResponse { follows: None, input, ..new }).await?;
        is_stored.then_some(()).ok_or(Error::Contended)
    }

    async fn try_put(self, new: &NewResponse<'_>) -> Result<bool, Error> {
        let (keys, path, id) = (&self.store.keys, &new.id.path(self.tenant), new.id.to_string());
        let chunks = |part: &[u8]| part.len().div_ceil(CHUNK_BYTES) as u32;
        let response = Response {
            input_chunks: chunks(new.input),
            output_chunks: chunks(new.output),
            ancestors: new.follows.map(|chain| chain.ancestors.clone()).unwrap_or_default(),
            is_deleted: false,
        };
        let format = if new.has_images { IMAGES_FORMAT } else { RESPONSES_FORMAT };
        let (mut head, mut also) = (Head::empty(path).in_format(format), Txn::default());
        if let Some(chain) = new.follows {
            let parent = chain.parent.to_string();
            also = (also.when(keys.head(&chain.parent.path(self.tenant)), chain.revision))
                .put(keys.children(&parent), Vec::new())
                .put(keys.child(&parent, &id), Vec::new());
            head.bytes += 2 * KEY_BYTES + response.encoded_len() as u64;
        }
        let parts = [new.input, new.output, new.body];
        let head = Head { log: id, response: Some(response), ..head };
        let head = parts.iter().try_fold(head, |head, part| head.extended(0, part.len()))?;
        self.store.switch_to_log(Switch { path, old: None, new: Some(&head), also }, &parts).await
    }

    pub async fn body(self, id: ResponseId) -> Result<Option<Loaded>, Error> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        let chunks = found.response.item_chunks()..found.head.value.chunks;
        self.store.read_part(&found, &[], chunks).await
    }

    pub async fn output(self, id: ResponseId) -> Result<Option<Loaded>, Error> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        let chunks = found.response.input_chunks..found.response.item_chunks();
        self.store.read_part(&found, &[], chunks).await
    }

    /// The items of all the responses before it, and then its own input.
    pub async fn input(self, id: ResponseId) -> Result<Option<Loaded>, Error> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        self.store.read_with_history(&found, found.response.input_chunks).await
    }

    pub async fn chain(self, id: ResponseId) -> Result<Option<Chain>, Error> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        let item_chunks = found.response.item_chunks();
        let items = self.store.read_with_history(&found, item_chunks).await?;
        let mut ancestors = found.response.ancestors;
        if ancestors.len() >= ANCESTORS_MAX {
            ancestors.clear();
        }
        ancestors.push(Ancestor { id: id.to_string(), item_chunks });
        Ok(items.map(|items| Chain { items, parent: id, revision: found.head.revision, ancestors }))
    }

    /// False if there is no such response.
    pub async fn delete(self, id: ResponseId) -> Result<bool, Error> {
        self.store.delete_response(id.path(self.tenant)).await
    }

    async fn find(self, id: ResponseId) -> Result<Option<Found>, Error> {
        self.store.find_response(id.path(self.tenant)).await
    }
}

impl Store {
    pub fn responses<'a>(&'a self, tenant: &'a str) -> Responses<'a> {
        Responses { store: self, tenant }
    }

    pub(crate) async fn delete_response(&self, path: String) -> Result<bool, Error> {
        let mut conflicts = Conflicts::default();
        while let Some(Found { path, head, response }) = self.find_response(path.clone()).await? {
            let response = Some(Response { is_deleted: true, ..response });
            let (old, new) = (Some(&head), Some(&Head { response, ..head.value.clone() }));
            if self.switch(Switch { path: &path, old, new, also: Txn::default() }, 0).await? {
                // If this fails, a sweep will do it.
                self.remove_ended(path, SystemTime::now()).await.ok();
                return Ok(true);
            }
            conflicts.pause().await?;
        }
        Ok(false)
    }

    /// Whether the response was deleted or has expired.
    pub(crate) fn has_ended(&self, head: &Head, now: SystemTime) -> bool {
        head.response.as_ref().is_some_and(|it| it.is_deleted) || self.has_expired(head, now)
    }

    /// Removes the response if it has ended and has no child, and then its parent likewise.
    pub(crate) async fn remove_ended(
        &self,
        mut path: String,
        now: SystemTime,
    ) -> Result<(), Error> {
        let mut conflicts = Conflicts::default();
        while let Some(head) = self.head(&path).await?.filter(|it| self.has_ended(&it.value, now)) {
            let (children, parent) = (self.keys.children(&head.value.log), head.value.parent());
            // The first key is the prefix itself. Its revision changes if a child comes meanwhile.
            let keys = self.kv.range(below(&children), 2).await?;
            if keys.len() > 1 {
                break;
            }
            let mut also = Txn::default().when(children.clone(), revision_of(keys.first()));
            also.then.push(Op::Delete(children));
            also.then.extend(parent.map(|it| Op::Delete(self.keys.child(it, &head.value.log))));
            if !self.switch(Switch { path: &path, old: Some(&head), new: None, also }, 0).await? {
                conflicts.pause().await?;
            } else if let Some(parent) = parent {
                (path, conflicts) = (response_beside(&path, parent), Conflicts::default());
            } else {
                break;
            }
        }
        Ok(())
    }

    async fn head(&self, path: &str) -> Result<Option<Record<Head>>, Error> {
        self.kv.get(&[self.keys.head(path)]).await?[0].as_ref().map(Record::decode).transpose()
    }

    async fn find_response(&self, path: String) -> Result<Option<Found>, Error> {
        let head = self.head(&path).await?;
        let head = head.filter(|head| !self.has_ended(&head.value, SystemTime::now()));
        Ok(head.and_then(|head| Some(Found { path, response: head.value.response.clone()?, head })))
    }

    /// The items of all the response's ancestors, and then the first `chunks` of its own log.
    async fn read_with_history(&self, found: &Found, chunks: u32) -> Result<Option<Loaded>, Error> {
        let (mut newest_first, mut step) = (Vec::new(), found.response.ancestors.clone());
        while let Some(oldest) = step.first() {
            let path = response_beside(&found.path, &oldest.id);
            let Some(earlier) = self.head(&path).await?.and_then(|it| it.value.response) else {
                return self.explain_gap(found, &self.keys.head(&path)).await;
            };
            newest_first.extend(step.into_iter().rev());
            step = earlier.ancestors;
        }
        newest_first.reverse();
        self.read_part(found, &newest_first, 0..chunks).await
    }

    /// The items of `ancestors`, and then those `chunks` of the response's own log.
    async fn read_part(
        &self,
        found: &Found,
        ancestors: &[Ancestor],
        chunks: Range<u32>,
    ) -> Result<Option<Loaded>, Error> {
        let runs = ancestors.iter().map(|it| (&it.id, 0..it.item_chunks));
        let mut keys = Vec::new();
        for (log, run) in runs.chain([(&found.head.value.log, chunks)]) {
            keys.extend(run.map(|index| self.keys.chunk(log, index)));
        }
        let mut loaded = Loaded::default();
        for keys in keys.chunks(CHUNKS_PER_GET) {
            for (key, chunk) in keys.iter().zip(self.kv.get(keys).await?) {
                let Some(chunk) = chunk else { return self.explain_gap(found, key).await };
                self.load_budget.append(&mut loaded, &chunk.value)?;
            }
        }
        Ok(Some(loaded))
    }

    /// A `key` that the response needs may be missing only if the response has ended meanwhile.
    async fn explain_gap(&self, found: &Found, key: &str) -> Result<Option<Loaded>, Error> {
        match self.find_response(found.path.clone()).await? {
            Some(_) => Err(Error::damaged(key, "it is missing, but a stored response needs it")),
            None => Ok(None),
        }
    }
}
