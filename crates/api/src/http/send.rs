//! The two ways in which every endpoint sends an answer: whole, or as server-sent events.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderValue, header};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures::Stream;
use serde::Serialize;

use super::REQUEST_ID;

/// A stream that is silent for this long gets a comment, well before proxies give up on it.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

pub(super) type EventResult = Result<Event, axum::Error>;

/// `held` counts the memory of `json`, and is dropped once the client has read it.
pub(super) fn held_json(json: Vec<u8>, held: impl Send + 'static) -> Response {
    struct HeldBody<T> {
        json: Vec<u8>,
        _held: T,
    }

    impl<T> AsRef<[u8]> for HeldBody<T> {
        fn as_ref(&self) -> &[u8] {
            &self.json
        }
    }

    let body = Bytes::from_owner(HeldBody { json, _held: held });
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub(super) fn event_stream(events: impl Stream<Item = EventResult> + Send + 'static) -> Response {
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE_INTERVAL).text("keep-alive");
    // Without this header, nginx gathers the tokens into large blocks.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response()
}

pub(super) fn event(data: impl Serialize) -> EventResult {
    with_data(Event::default(), data)
}

pub(super) fn named_event(name: &str, data: impl Serialize) -> EventResult {
    with_data(Event::default().event(name), data)
}

/// Serializes in one piece, since `Event::json_data` scans each small write for line breaks.
fn with_data(event: Event, data: impl Serialize) -> EventResult {
    Ok(event.data(serde_json::to_string(&data).map_err(axum::Error::new)?))
}

pub(super) fn with_request_id(mut response: Response, request_id: &str) -> Response {
    response.headers_mut().extend(HeaderValue::from_str(request_id).map(|id| (REQUEST_ID, id)));
    response
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_gets_comments() {
        let first = event_stream(stream::pending()).into_body().into_data_stream().next().await;
        assert_eq!(first.unwrap().unwrap(), ": keep-alive\n\n");
    }
}
