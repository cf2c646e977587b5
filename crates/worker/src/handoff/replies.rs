//! The replies to one streaming call.

use tokio::sync::mpsc;
use tonic::Status;

use super::in_time;

pub(super) struct Replies<T>(pub mpsc::Sender<Result<T, Status>>);

impl<T> Replies<T> {
    pub async fn send(&self, reply: T) -> Result<(), Status> {
        let sent = in_time(self.0.send(Ok(reply))).await?;
        sent.map_err(|_| Status::cancelled("the caller has gone"))
    }
}
