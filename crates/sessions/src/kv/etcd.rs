//! The store in etcd.

use std::ops::Range;
use std::time::{Duration, Instant};

use baton_cluster::etcd::{Etcd, EtcdError};
use etcd_client::{
    Client, Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, PutOptions, TxnOp,
    TxnOpResponse,
};

use super::quota::Quota;
use super::{Entry, Kv, Lease, Op, REPLY_BYTES_MAX, Revision, Txn, revision_of};
use crate::Error;

/// A call that fails this soon has met a broken connection, and another endpoint may answer.
const QUICK_FAILURE: Duration = Duration::from_secs(1);

pub struct EtcdKv {
    etcd: Etcd,
    quota: Quota,
}

impl EtcdKv {
    pub fn new(etcd: Etcd) -> Self {
        Self { etcd, quota: Quota::default() }
    }
}

#[async_trait::async_trait]
impl Kv for EtcdKv {
    async fn get(&self, keys: &[String]) -> Result<Vec<Option<Entry>>, Error> {
        match get_together(&self.etcd, keys).await {
            // A full etcd refuses every transaction, even one that only reads.
            Err(EtcdError::Full) => Ok(get_in_turn(&self.etcd, keys).await?),
            found => Ok(found?),
        }
    }

    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        let start = keys.start.as_str();
        let options = &GetOptions::new().with_range(keys.end).with_limit(limit as i64);
        let read = |client: Client| async move {
            let mut client = client.kv_client().max_decoding_message_size(REPLY_BYTES_MAX);
            client.get(start, Some(options.clone())).await
        };
        Ok(repeatable(&self.etcd, read).await?.take_kvs().into_iter().map(entry).collect())
    }

    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error> {
        let _permit = self.quota.admit(&self.etcd, txn).await?;
        let compare = |(key, revision): &(String, Revision)| {
            Compare::mod_revision(key.as_str(), CompareOp::Equal, *revision)
        };
        let txn = etcd_client::Txn::new()
            .when(txn.when.iter().map(compare).collect::<Vec<_>>())
            .and_then(txn.then.iter().map(operation).collect::<Vec<_>>());
        let reply = self.etcd.call(|mut client| async move { client.txn(txn).await }).await;
        let done = unless_lease_lost(reply)?.filter(|reply| reply.succeeded());
        Ok(done.and_then(|reply| reply.header().map(|header| header.revision())))
    }

    /// Watches from the present and then reads, which a compaction cannot upset.
    async fn changed(&self, key: &str, revision: Revision) -> Result<(), Error> {
        let watch = |mut client: Client| async move {
            let mut events = client.watch(key, None).await?;
            // The first message confirms the watch.
            events.message().await.map(|_| events)
        };
        let mut events = self.etcd.call(watch).await?;
        while revision_of(self.get(&[key.to_owned()]).await?[0].as_ref()) == revision {
            let event = events.message().await.map_err(EtcdError::from)?;
            if event.is_none_or(|event| event.canceled()) {
                return Err(Error::Unavailable("etcd ended a watch".into()));
            }
        }
        Ok(())
    }

    async fn grant(&self, lifetime: Duration) -> Result<Lease, Error> {
        let seconds = lifetime.as_secs() as i64;
        let grant = |mut client: Client| async move { client.lease_grant(seconds, None).await };
        Ok(Lease(repeatable(&self.etcd, grant).await?.id()))
    }

    async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        // Opening a keep-alive stream renews the lease once.
        let renew = |mut client: Client| async move { client.lease_keep_alive(lease.0).await };
        Ok(unless_lease_lost(repeatable(&self.etcd, renew).await)?.is_some())
    }

    async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        let revoke = |mut client: Client| async move { client.lease_revoke(lease.0).await };
        unless_lease_lost(repeatable(&self.etcd, revoke).await).map(drop)
    }
}

async fn get_together(etcd: &Etcd, keys: &[String]) -> Result<Vec<Option<Entry>>, EtcdError> {
    let gets: Vec<_> = keys.iter().map(|key| TxnOp::get(key.as_str(), None)).collect();
    let txn = &etcd_client::Txn::new().and_then(gets);
    let reply = repeatable(etcd, |mut client| async move { client.txn(txn.clone()).await }).await?;
    let found = reply.op_responses().into_iter().map(|response| match response {
        TxnOpResponse::Get(mut found) => found.take_kvs().pop().map(entry),
        _ => None,
    });
    Ok(found.collect())
}

/// Reads each key at the revision at which the first was read.
async fn get_in_turn(etcd: &Etcd, keys: &[String]) -> Result<Vec<Option<Entry>>, EtcdError> {
    let (mut entries, mut moment) = (Vec::new(), None);
    for key in keys {
        let options = moment.map(|revision| GetOptions::new().with_revision(revision));
        let get = |mut client: Client| async move { client.get(key.as_str(), options).await };
        let mut reply = etcd.call(get).await?;
        moment = moment.or(reply.header().map(|header| header.revision()));
        entries.push(reply.take_kvs().pop().map(entry));
    }
    Ok(entries)
}

/// Makes a call that does no harm if it takes effect twice.
async fn repeatable<T, F>(etcd: &Etcd, request: impl Fn(Client) -> F) -> Result<T, EtcdError>
where
    F: Future<Output = Result<T, etcd_client::Error>>,
{
    let start = Instant::now();
    match etcd.call(&request).await {
        Err(EtcdError::Unavailable(_)) if start.elapsed() < QUICK_FAILURE => {}
        outcome => return outcome,
    }
    etcd.call(request).await
}

fn unless_lease_lost<T>(outcome: Result<T, EtcdError>) -> Result<Option<T>, Error> {
    match outcome {
        Err(EtcdError::LeaseLost) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn entry(found: KeyValue) -> Entry {
    let revision = found.mod_revision();
    let (key, value) = found.into_key_value();
    Entry { key: String::from_utf8_lossy(&key).into_owned(), value, revision }
}

fn operation(op: &Op) -> TxnOp {
    match op.clone() {
        Op::Put { key, value, lease } => {
            TxnOp::put(key, value, lease.map(|lease| PutOptions::new().with_lease(lease.0)))
        }
        Op::Delete(key) => TxnOp::delete(key, None),
        Op::DeletePrefix(prefix) => TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix())),
    }
}

impl From<EtcdError> for Error {
    fn from(error: EtcdError) -> Self {
        match error {
            EtcdError::Unavailable(cause) => Self::Unavailable(cause),
            EtcdError::Denied(_) => Self::Unavailable(error.to_string()),
            EtcdError::Full => Self::NoSpace,
            _ => Self::Refused(error.to_string()),
        }
    }
}
