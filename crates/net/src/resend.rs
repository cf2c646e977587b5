//! Sends a call again that its connection ended too early to carry.
//!
//! A server that ages a connection out takes no call after its GOAWAY. The gRPC library connects
//! anew, but fails the calls that it had queued for the old connection.

use std::error::Error;
use std::iter;

use futures::{FutureExt, StreamExt, stream};
use http_body_util::{BodyStream, Full, StreamBody};
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::{Request, Response};
use tonic::transport::{self, Channel};
use tower::{Service, ServiceExt};

const RESENDS_MAX: u32 = 16;

/// `channel` is ready. A call whose request is a stream is sent once.
pub(crate) async fn call(
    mut channel: Channel,
    request: Request<Body>,
) -> Result<Response<Body>, transport::Error> {
    let (head, body) = request.into_parts();
    let message = match whole(body) {
        Ok(message) => message,
        Err(body) => return channel.call(Request::from_parts(head, body)).await,
    };
    let mut resends = 0;
    loop {
        let body = Body::new(Full::new(message.clone()));
        match channel.call(Request::from_parts(head.clone(), body)).await {
            Err(error) if resends < RESENDS_MAX && was_not_taken(&error) => resends += 1,
            outcome => return outcome,
        }
        channel.ready().await?;
    }
}

/// The bytes of a body that is one frame and has ended, or else the body as it was.
fn whole(body: Body) -> Result<Bytes, Body> {
    let mut frames = BodyStream::new(body).fuse();
    let taken: Vec<_> = iter::from_fn(|| frames.next().now_or_never().flatten()).take(2).collect();
    match &*taken {
        [Ok(only)] if frames.is_done() && only.is_data() => {
            Ok(only.data_ref().cloned().unwrap_or_default())
        }
        _ => Err(Body::new(StreamBody::new(stream::iter(taken).chain(frames)))),
    }
}

/// Whether the call was never written, or came after the last that the server said it would take.
fn was_not_taken(error: &transport::Error) -> bool {
    let is_sent_away = |error: &h2::Error| {
        error.is_go_away() && error.is_remote() && error.reason() == Some(h2::Reason::NO_ERROR)
    };
    iter::successors(error.source(), |&cause| cause.source()).any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || cause.downcast_ref().is_some_and(is_sent_away)
    })
}
