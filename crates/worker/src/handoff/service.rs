//! The calls of `baton.v1.HandOff`.

use std::convert::Infallible;
use std::sync::Arc;

use baton_proto::link::MESSAGE_BYTES_MAX;
use baton_proto::v1;
use baton_proto::v1::hand_off_server::{HandOff, HandOffServer};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::exports::Exports;
use super::prefill::Prefill;
use super::replies::Replies;
use super::{RoleState, transport};
use crate::Worker;

/// Replies that may wait for the transport.
const REPLIES_MAX: usize = 64;

type Stream<T> = ReceiverStream<Result<T, Status>>;

impl Worker {
    /// It refuses every call unless the worker's role is `Prefill`.
    pub fn hand_off_service(&self) -> HandOffServer<Self> {
        HandOffServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    fn exports(&self) -> Result<&Arc<Exports>, Status> {
        match self.role_state.get() {
            Some(RoleState::Prefill(exports)) => Ok(exports),
            _ => Err(Status::failed_precondition("this worker's role is not prefill")),
        }
    }

    /// Runs `serve` until it fails, its caller goes or the worker ends.
    fn reply_with<T, F>(&self, serve: impl FnOnce(Replies<T>) -> F) -> Response<Stream<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<Infallible, Status>> + Send + 'static,
    {
        let (replies, stream) = mpsc::channel(REPLIES_MAX);
        let (serving, worker) = (serve(Replies(replies.clone())), self.clone());
        tokio::spawn(async move {
            let status = tokio::select! {
                Err(status) = serving => status,
                reason = worker.ended() => Status::unavailable(reason.to_string()),
                () = replies.closed() => return,
            };
            replies.try_send(Err(status)).ok();
        });
        Response::new(ReceiverStream::new(stream))
    }
}

#[tonic::async_trait]
impl HandOff for Worker {
    type PrefillStream = Stream<v1::Sealed>;
    type PairStream = Stream<v1::PairEvent>;

    async fn prefill(
        &self,
        call: Request<v1::Sealed>,
    ) -> Result<Response<Self::PrefillStream>, Status> {
        let prefill = Prefill::begin(self, self.exports()?, call.into_inner()).await?;
        Ok(self.reply_with(|replies| prefill.serve(replies)))
    }

    async fn read_pages(
        &self,
        call: Request<v1::PageRange>,
    ) -> Result<Response<v1::Sealed>, Status> {
        self.exports()?.read(call.into_inner()).await.map(Response::new)
    }

    async fn pair(
        &self,
        call: Request<Streaming<v1::PairCommand>>,
    ) -> Result<Response<Self::PairStream>, Status> {
        let (exports, commands) = (self.exports()?.clone(), call.into_inner());
        Ok(self.reply_with(|replies| transport::serve_pair(exports, commands, replies)))
    }
}
