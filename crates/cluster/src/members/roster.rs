//! A gateway's copy of the records.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use etcd_client::{
    Client, EventType, GetOptions, KeyValue, WatchOptions, WatchResponse, WatchStream,
};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::record::Record;
use super::{KnownModel, MEMBERS, MODELS, Member, Outage, RETRY_INTERVAL};
use crate::etcd::{CALL_TIMEOUT, Etcd, EtcdError};

/// How long a watch may be quiet before etcd is asked whether it is still there.
const QUIET_MAX: Duration = Duration::from_secs(2);
/// How long etcd has to report its progress, before it is asked in another way.
const PROGRESS_TIMEOUT: Duration = Duration::from_millis(500);
/// Tens of thousands of records.
const LIST_BYTES_MAX: usize = 32 << 20;

/// By key, since a deletion names nothing else.
type Records<T> = BTreeMap<Vec<u8>, T>;

/// The members as last heard of. Without etcd it is simply built from its members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    members: Records<Member>,
    models: Records<KnownModel>,
    /// Why it may be out of date.
    pub problem: Option<String>,
}

impl Roster {
    /// With no members, and the reason for that.
    pub fn outdated(problem: &str) -> Self {
        Self { problem: Some(problem.to_owned()), ..Self::default() }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    /// The members' models, then those that have had a member lately. One may come several times.
    pub fn models(&self) -> impl Iterator<Item = KnownModel> {
        self.members().flat_map(Member::models).chain(self.models.values().cloned())
    }

    /// `models` is what the keys of the models' records start with.
    fn apply(&mut self, changes: &WatchResponse, models: &str) {
        for event in changes.events() {
            let Some(record) = event.kv() else { continue };
            match (event.event_type(), record.key().starts_with(models.as_bytes())) {
                (EventType::Put, false) => put(&mut self.members, record),
                (EventType::Put, true) => put(&mut self.models, record),
                (EventType::Delete, false) => drop(self.members.remove(record.key())),
                (EventType::Delete, true) => drop(self.models.remove(record.key())),
            }
        }
    }
}

/// One record that cannot be read must not hide the others.
fn put<T: Record>(records: &mut Records<T>, record: &KeyValue) {
    match T::decode(record.value()) {
        Ok(value) => drop(records.insert(record.key().to_vec(), value)),
        Err(error) => {
            let key = String::from_utf8_lossy(record.key());
            tracing::warn!(?key, error = error.to_string(), "ignoring a record");
            records.remove(record.key());
        }
    }
}

impl FromIterator<Member> for Roster {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
        let records = members.into_iter().map(|member| (member.id.clone().into_bytes(), member));
        Self { members: records.collect(), ..Self::default() }
    }
}

/// Keeps `roster` equal to what etcd has. While etcd is away, its members stay as they were.
///
/// A broken watch is never resumed, but begun again from a full list. That one path covers a
/// compaction, a restart, and an etcd that comes back empty or from a backup.
pub async fn follow(etcd: Etcd, roster: watch::Sender<Roster>) -> Infallible {
    let mut outage = Outage::default();
    loop {
        let Err(error) = list_and_watch(&etcd, &roster, &mut outage).await;
        roster.send_modify(|roster| roster.problem = Some(error.to_string()));
        outage.report("follow the members", Some(error));
        etcd.disconnect().await;
        sleep(RETRY_INTERVAL).await;
    }
}

async fn list_and_watch(
    etcd: &Etcd,
    roster: &watch::Sender<Roster>,
    outage: &mut Outage,
) -> Result<Infallible, EtcdError> {
    let (members, models) = (&*etcd.prefix(&[MEMBERS]), &*etcd.prefix(&[MODELS]));
    let open = |client: Client| async move {
        let mut keys = client.kv_client().max_decoding_message_size(LIST_BYTES_MAX);
        let member_list = keys.get(members, Some(GetOptions::new().with_prefix())).await?;
        let model_list = keys.get(models, Some(GetOptions::new().with_prefix())).await?;
        // Newer etcds report no progress on a watch that starts beyond their revision. So these
        // start at the first list's, and may repeat a change that a list has already.
        let listed_at = member_list.header().map_or(0, |header| header.revision());
        let options = WatchOptions::new().with_prefix().with_start_revision(listed_at);
        let mut changes = client.watch_client().watch(members, Some(options.clone())).await?;
        changes.watch(models, Some(options)).await?;
        Ok((member_list, model_list, changes, client))
    };
    let (member_list, model_list, mut changes, client) = etcd.call(open).await?;
    let mut listed = Roster::default();
    member_list.kvs().iter().for_each(|record| put(&mut listed.members, record));
    model_list.kvs().iter().for_each(|record| put(&mut listed.models, record));
    roster.send_replace(listed);
    outage.report("follow the members", None);

    loop {
        let next = next_changes(etcd, &client, &mut changes).await?;
        if !next.events().is_empty() {
            roster.send_modify(|roster| roster.apply(&next, models));
        }
    }
}

/// Fails within seconds if the endpoint is frozen or cut off, which by itself looks like calm.
/// `client` is the one that has the watch.
async fn next_changes(
    etcd: &Etcd,
    client: &Client,
    changes: &mut WatchStream,
) -> Result<WatchResponse, EtcdError> {
    let next = loop {
        if let Ok(next) = timeout(QUIET_MAX, changes.message()).await {
            break next;
        }
        changes.request_progress().await?;
        if let Ok(next) = timeout(PROGRESS_TIMEOUT, changes.message()).await {
            break next;
        }
        // A healthy etcd may leave that request unanswered, but not a read.
        let read = timeout(CALL_TIMEOUT, etcd.probe(client.clone())).await;
        read.map_err(|_| EtcdError::silence())??;
    };
    match next? {
        Some(next) if next.compact_revision() != 0 => Err(EtcdError::Compacted),
        Some(next) if next.canceled() => Err(EtcdError::Refused(next.cancel_reason().to_owned())),
        Some(next) => Ok(next),
        None => Err(EtcdError::Unavailable("it ended the watch".into())),
    }
}
