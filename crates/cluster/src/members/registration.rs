//! A worker's record, kept in etcd for as long as the worker lives.

use std::convert::Infallible;
use std::time::Duration;

use etcd_client::PutOptions;
use tokio::time::{Instant, sleep};

use super::record::Record;
use super::{MEMBERS, Member, Outage, RETRY_INTERVAL, models};
use crate::etcd::{Etcd, EtcdError};

/// How long the record of a dead worker stays. Gateways do not wait for it: they have the link.
pub const LEASE_TTL: Duration = Duration::from_secs(10);
/// Leaves time for a renewal to meet silence and be repeated at another endpoint.
const RENEW_INTERVAL: Duration = Duration::from_secs(2);

/// Its futures may be dropped at any point.
pub struct Registration {
    etcd: Etcd,
    lease: Option<i64>,
    /// Whether the record has been written under `lease`.
    written: bool,
    /// When the models' records were last renewed, since `lease` was taken.
    model_renewed: Option<Instant>,
    outage: Outage,
}

impl Registration {
    pub fn new(etcd: Etcd) -> Self {
        Self { etcd, lease: None, written: false, model_renewed: None, outage: Outage::default() }
    }

    /// Resolves once etcd has `member` as it is now, however long etcd is away.
    pub async fn publish(&mut self, member: &Member) {
        loop {
            let error = self.renew(member).await.err();
            let published = error.is_none();
            self.outage.report("register with etcd", error);
            if published {
                return;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Publishes `member`, and again whenever its lease or its record is lost.
    pub async fn keep(&mut self, member: &Member) -> Infallible {
        loop {
            self.publish(member).await;
            sleep(RENEW_INTERVAL).await;
        }
    }

    /// Removes the record. If that fails, it goes within [`LEASE_TTL`].
    pub async fn leave(&mut self) -> Result<(), EtcdError> {
        let Some(lease) = self.lease else { return Ok(()) };
        match self.etcd.call(|mut etcd| async move { etcd.lease_revoke(lease).await }).await {
            Ok(_) | Err(EtcdError::LeaseLost) => self.lease = None,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn renew(&mut self, member: &Member) -> Result<(), EtcdError> {
        let lease = self.live_lease().await?;
        if self.model_renewed.is_none_or(|renewed| renewed.elapsed() >= models::RENEW_INTERVAL) {
            for model in member.models() {
                models::remember(&self.etcd, &model).await?;
            }
            self.model_renewed = Some(Instant::now());
        }
        let (key, record) = (self.etcd.key(&[MEMBERS, &member.id]), member.encode());
        let key = key.as_str();
        let stored = self.etcd.call(|mut etcd| async move { etcd.get(key, None).await }).await?;
        match stored.kvs().first() {
            Some(stored) if stored.lease() == lease && stored.value() == record => return Ok(()),
            Some(stored) if stored.lease() != lease && self.written => tracing::warn!(
                address = member.address,
                "another worker registers this address; give each its own --advertise-host"
            ),
            _ => {}
        }
        let options = Some(PutOptions::new().with_lease(lease));
        self.etcd.call(|mut etcd| async move { etcd.put(key, record, options).await }).await?;
        self.written = true;
        Ok(())
    }

    /// Renews the lease, or takes a new one.
    async fn live_lease(&mut self) -> Result<i64, EtcdError> {
        if let Some(lease) = self.lease {
            match self.etcd.call(|mut etcd| async move { etcd.lease_keep_alive(lease).await }).await
            {
                Err(EtcdError::LeaseLost) => tracing::warn!("the lease is lost; taking another"),
                renewed => return renewed.map(|_| lease),
            }
        }
        (self.lease, self.written, self.model_renewed) = (None, false, None);
        let ttl = LEASE_TTL.as_secs() as i64;
        let lease = self.etcd.call(|mut etcd| async move { etcd.lease_grant(ttl, None).await });
        Ok(*self.lease.insert(lease.await?.id()))
    }
}
