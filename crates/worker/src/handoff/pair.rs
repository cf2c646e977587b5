//! One end of a pair of devices, on a thread of its own.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use baton_engine::{Abort, DeviceError, PageStore, Side};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::hold::HeldPages;
use super::{Failure, in_time};

/// NCCL loads its kernels and probes the network before it connects.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

type Done = oneshot::Sender<Result<u64, DeviceError>>;

/// Dropping it aborts the pair. Pages that are on their way stay held until that has taken effect.
pub(super) struct Pair {
    transfers: mpsc::Sender<(HeldPages, Done)>,
    abort: Abort,
}

impl Pair {
    pub async fn connect(
        store: Arc<dyn PageStore>,
        ticket: Vec<u8>,
        side: Side,
        pages: usize,
    ) -> Result<Self, Failure> {
        let ((transfers, mut next), (connected, outcome)) = (mpsc::channel(1), oneshot::channel());
        let pair = Self { transfers, abort: Abort::default() };
        let abort = pair.abort.clone();
        let run = move || {
            let device = store.pairing().and_then(|it| it.pair(&ticket, side, pages, &abort));
            connected.send(device.as_ref().map(drop).map_err(Clone::clone)).ok();
            let Ok(mut device) = device else { return };
            while let Some((held, done)) = next.blocking_recv() {
                done.send(device.transfer(held.pages())).ok();
            }
        };
        let spawned = thread::Builder::new().name("baton-kv-pair".into()).spawn(run);
        spawned.map_err(|error| Failure::Other(format!("cannot start a thread: {error}")))?;
        let outcome = timeout(CONNECT_TIMEOUT, outcome).await.map_err(|_| Failure::Silent)?;
        outcome.map_err(|_| gone())??;
        Ok(pair)
    }

    /// Returns the checksum. After an error the two ends may be out of step, so the pair must be dropped.
    pub async fn transfer(&mut self, held: HeldPages) -> Result<u64, Failure> {
        let (done, outcome) = oneshot::channel();
        self.transfers.try_send((held, done)).map_err(|_| gone())?;
        Ok(in_time(outcome).await?.map_err(|_| gone())??)
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.abort.fire("the pair has been dissolved");
    }
}

fn gone() -> Failure {
    Failure::Other("the pair's thread has ended".into())
}
