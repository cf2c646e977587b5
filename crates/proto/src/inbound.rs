//! Decoding what clients send, within a bound on memory and without holding up other streams.
//!
//! Two bytes on the wire can decode to a message of hundreds, so a limit on size is not enough.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{Message, Name};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorSet};
use tokio::runtime::{Handle, RuntimeFlavor};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::inference::ModelInferRequest;

/// Fields of one request's messages, or values of its JSON. Token ids do not count.
pub const VALUES_MAX: usize = 500_000;
/// Up to this many bytes are parsed in about a millisecond.
const INLINE_BYTES_MAX: usize = 64 << 10;
/// The number of that field in a `ModelInferRequest`, and how far it is looked for.
const RAW_INPUT_CONTENTS: u32 = 7;
const FIELDS_LOOKED_AT: usize = 64;

/// Does `work` on an input of so many `bytes`. If that may take long, another thread takes over the
/// other tasks of this one first.
pub fn aside<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let has_threads =
        || Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
    if bytes > INLINE_BYTES_MAX && has_threads() {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

/// The codec of the servers that take prompts. It sends `T` and receives `U`.
pub struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Name + Default> Decoder for Codec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        aside(bytes_to_parse::<U>(buffer.chunk()), || {
            // A field takes two bytes at least.
            if buffer.remaining() > 2 * VALUES_MAX {
                let mut fields = 0;
                count(&format!(".{}", U::full_name()), buffer.chunk(), &mut fields);
                if fields > VALUES_MAX {
                    return Err(Status::invalid_argument(format!(
                        "the request has more than {VALUES_MAX} values besides token ids; split it"
                    )));
                }
            }
            ProstDecoder::default().decode(buffer)
        })
    }
}

/// Leaves out KServe's raw tensors, which decoding only slices off.
fn bytes_to_parse<U: Name>(message: &[u8]) -> usize {
    let mut rest = message;
    let mut raw_bytes = 0;
    for _ in 0..if U::NAME == ModelInferRequest::NAME { FIELDS_LOOKED_AT } else { 0 } {
        let before = rest.len();
        let Ok((number, wire_type)) = decode_key(&mut rest) else { break };
        let Ok(()) = skip_field(wire_type, number, &mut rest, DecodeContext::default()) else {
            break;
        };
        if number == RAW_INPUT_CONTENTS {
            raw_bytes += before - rest.len();
        }
    }
    message.len() - raw_bytes
}

/// For each type of message, the types of those of its fields that are messages.
type Nesting = HashMap<String, HashMap<u32, String>>;

static NESTING: LazyLock<Nesting> = LazyLock::new(|| {
    let set = FileDescriptorSet::decode(crate::DESCRIPTORS).expect("the descriptors are built in");
    let mut nesting = Nesting::new();
    for file in &set.file {
        describe(&format!(".{}", file.package()), &file.message_type, &mut nesting);
    }
    nesting
});

fn describe(scope: &str, messages: &[DescriptorProto], nesting: &mut Nesting) {
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        describe(&name, &message.nested_type, nesting);
        let inner = message.field.iter().filter(|field| field.r#type() == Type::Message);
        let inner = inner.map(|field| (field.number() as u32, field.type_name().to_owned()));
        nesting.insert(name, inner.collect());
    }
}

/// Adds to `fields` until they are too many. It stops at a fault, which decoding then reports. No
/// request's type contains itself, so the depth is that of the contract.
fn count(message: &str, mut bytes: &[u8], fields: &mut usize) -> Option<()> {
    let inner = &NESTING[message];
    while !bytes.is_empty() && *fields <= VALUES_MAX {
        *fields += 1;
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        match inner.get(&number).filter(|_| wire_type == WireType::LengthDelimited) {
            Some(message) => {
                let length = usize::try_from(decode_varint(&mut bytes).ok()?).ok()?;
                count(message, bytes.split_off(..length)?, fields)?;
            }
            None => skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::generate_request::Input;
    use crate::v1::{Chat, ChatMessage, GenerateRequest, Tokens};

    #[test]
    fn raw_tensors_take_no_time_to_parse() {
        let raw_input_contents = vec![vec![0; 1 << 20].into(); 2];
        let request =
            ModelInferRequest { id: "abc".into(), raw_input_contents, ..Default::default() };
        let bytes = request.encode_to_vec();
        assert_eq!(bytes_to_parse::<ModelInferRequest>(&bytes), 5);
        assert_eq!(bytes_to_parse::<GenerateRequest>(&bytes), bytes.len());
    }

    #[test]
    fn fields_are_counted_in_messages_but_not_in_text_or_ids() {
        let message = ChatMessage { role: "user".into(), ..ChatMessage::default() };
        for (input, want) in [
            (Input::Chat(Chat { messages: vec![message; 3], ..Chat::default() }), 7),
            (Input::Text("\n\0".repeat(100)), 1),
            (Input::Tokens(Tokens { ids: vec![8; 100] }), 2),
        ] {
            let bytes =
                GenerateRequest { input: Some(input), ..Default::default() }.encode_to_vec();
            let mut fields = 0;
            count(".baton.v1.GenerateRequest", &bytes, &mut fields).unwrap();
            assert_eq!(fields, want);
        }
    }
}
