//! Receives a call's messages as [uploads](crate::uploads), and gives the gRPC library only whole
//! ones. It would reserve a message's length on reading its header, and wait for the rest for ever.

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::Request;
use futures::{TryStreamExt, stream};
use tonic::Status;

use crate::uploads::{UPLOADS, UploadError};

/// A flag, then the message's length.
const HEADER_BYTES: usize = 5;
/// The methods on which a client sends a stream. Any other call is received to its end first.
const STREAMING_METHODS: [&str; 3] = ["/Multiplex", "/ModelStreamInfer", "/ServerReflectionInfo"];

/// The call, once it can be served. A message may have `bytes_max`.
pub async fn receive(call: Request, bytes_max: usize) -> Result<Request, Status> {
    let (head, body) = call.into_parts();
    let mut body = body.into_data_stream();
    let body = if STREAMING_METHODS.iter().any(|method| head.uri.path().ends_with(method)) {
        let next = move |(rest, body)| next_messages(rest, body, bytes_max);
        Body::from_stream(stream::try_unfold((Bytes::new(), body), next))
    } else {
        let is_too_long = |data: &[u8]| {
            data.len() > HEADER_BYTES + bytes_max || whole_len(data, bytes_max).is_err()
        };
        let data = UPLOADS.receive(Bytes::new(), &mut body, is_too_long).await?;
        whole_len(&data, bytes_max)?;
        data.into()
    };
    Ok(Request::from_parts(head, body))
}

/// One or more whole messages, and what is left to read. The wait for a message to begin has no limit.
async fn next_messages(
    mut data: Bytes,
    mut body: BodyDataStream,
    bytes_max: usize,
) -> Result<Option<(Bytes, (Bytes, BodyDataStream))>, Status> {
    while data.is_empty() {
        let Some(chunk) = body.try_next().await.map_err(UploadError::from)? else {
            return Ok(None);
        };
        data = chunk;
    }
    if whole_len(&data, bytes_max)?.is_none() {
        let is_enough = |data: &[u8]| !matches!(whole_len(data, bytes_max), Ok(None));
        data = UPLOADS.receive(data, &mut body, is_enough).await?;
    }
    // If the body has ended within a message, the library reports that.
    let mut len = whole_len(&data, bytes_max)?.unwrap_or(data.len());
    while let Ok(Some(more)) = whole_len(&data[len..], bytes_max) {
        len += more;
    }
    let rest = Bytes::copy_from_slice(&data.split_off(len));
    Ok(Some((data, (rest, body))))
}

/// The length of the first message with its header, if `data` has all of it.
fn whole_len(data: &[u8], bytes_max: usize) -> Result<Option<usize>, Status> {
    let Some(&[_, length @ ..]) = data.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes(length) as usize {
        length if length > bytes_max => Err(Status::out_of_range(format!(
            "the message has {length} bytes, and at most {bytes_max} are allowed; shorten it"
        ))),
        length => Ok(Some(HEADER_BYTES + length).filter(|&whole| whole <= data.len())),
    }
}

impl From<UploadError> for Status {
    fn from(error: UploadError) -> Self {
        match error {
            UploadError::Evicted => Self::resource_exhausted(error.to_string()),
            UploadError::TooSlow => Self::deadline_exceeded(error.to_string()),
            UploadError::Broken(cause) => Self::from_error(cause.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_stream_is_passed_on_in_whole_messages_however_it_is_cut() {
        let wire = b"\0\0\0\0\x02ab\0\0\0\0\0\0\0\0\0\x03abc\0\0\0\0\x04";
        for chunk_len in 1..=wire.len() {
            let chunks = stream::iter(wire.chunks(chunk_len).map(Ok::<_, Infallible>));
            let call = Request::post("/a/Multiplex").body(Body::from_stream(chunks)).unwrap();
            let mut body = receive(call, 3).await.unwrap().into_body().into_data_stream();
            let mut passed = Vec::new();
            let error = loop {
                match body.next().await.unwrap() {
                    Ok(messages) => passed.extend(messages),
                    Err(error) => break Status::from_error(error.into()),
                }
                assert!([7, 12, 20].contains(&passed.len()), "in chunks of {chunk_len}");
            };
            assert_eq!((&passed[..], error.code()), (&wire[..20], tonic::Code::OutOfRange));
        }
    }
}
