//! A model's record, which outlives its workers. It tells a gateway that starts after their loss
//! that the model is unavailable, and not unknown.

use std::time::Duration;

use etcd_client::PutOptions;

use super::record::Record;
use super::{KnownModel, MODELS};
use crate::etcd::{Etcd, EtcdError};

/// How long the record stays after its last renewal.
const TTL: Duration = Duration::from_secs(24 * 3600);
pub const RENEW_INTERVAL: Duration = Duration::from_secs(600);

/// Writes the record or renews it. All of a model's workers share its one lease.
pub async fn remember(etcd: &Etcd, model: &KnownModel) -> Result<(), EtcdError> {
    let (key, record) = (etcd.key(&[MODELS, &model.name]), model.encode());
    etcd.call(|mut etcd| async move {
        let stored = etcd.get(key.as_str(), None).await?;
        let lease = match stored.kvs().first().filter(|stored| stored.lease() != 0) {
            Some(stored) => {
                etcd.lease_keep_alive(stored.lease()).await?;
                if stored.value() == record {
                    return Ok(());
                }
                stored.lease()
            }
            None => etcd.lease_grant(TTL.as_secs() as i64, None).await?.id(),
        };
        etcd.put(key, record, Some(PutOptions::new().with_lease(lease))).await.map(drop)
    })
    .await
}
