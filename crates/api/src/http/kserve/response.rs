//! From the protocol's messages to the bodies of responses.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::LazyLock;

use axum::body::{Body, Bytes};
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_proto::inbound::aside;
use baton_proto::inference::ModelInferResponse;
use baton_proto::inference::model_infer_response::InferOutputTensor;
use futures::stream;
use prost::Name;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::{Value, json};

use crate::kserve::{Element, Format};
use crate::openai::error::ApiError;

/// In a body with binary tensors, the length of the JSON before them.
pub const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(baton_proto::DESCRIPTORS).expect("the descriptors are built in")
});

/// Which outputs follow the JSON as raw bytes.
pub struct BinaryOutputs {
    pub by_default: bool,
    pub by_name: HashMap<String, bool>,
}

/// As Triton writes a message: with every field under its own name, and every integer as a number.
pub fn json<T: Name>(message: &T) -> Value {
    let descriptor = DESCRIPTORS.get_message_by_name(&T::full_name());
    let mut dynamic = DynamicMessage::new(descriptor.expect("every message has a descriptor"));
    dynamic.transcode_from(message).expect("the descriptor is the message's");
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    let value = dynamic.serialize_with_options(serde_json::value::Serializer, &options);
    value.expect("a message can be written as JSON")
}

/// Binary outputs are sent from where they are.
pub fn encode(response: ModelInferResponse, binary: &BinaryOutputs) -> Result<Response, ApiError> {
    let ModelInferResponse { model_name, model_version, id, outputs, .. } = response;
    let (mut described, mut parts) = (Vec::new(), Vec::new());
    for (output, raw) in outputs.into_iter().zip(response.raw_output_contents) {
        let InferOutputTensor { name, datatype, shape, .. } = output;
        let mut head = json!({"name": name, "datatype": datatype, "shape": shape});
        if *binary.by_name.get(&name).unwrap_or(&binary.by_default) {
            head["parameters"] = json!({"binary_data_size": raw.len()});
            described.push(head.to_string());
            parts.push(raw);
        } else {
            let format = Format::of(&datatype)?;
            described.push(with_array(&head, "data", aside(raw.len(), || data(format, &raw))?));
        }
    }
    let mut head = json!({"model_name": model_name, "model_version": model_version});
    if !id.is_empty() {
        head["id"] = id.into();
    }
    let head = Bytes::from(with_array(&head, "outputs", described.join(",")));
    if parts.is_empty() {
        return Ok(([(header::CONTENT_TYPE, "application/json")], head).into_response());
    }
    let length = head.len() + parts.iter().map(Bytes::len).sum::<usize>();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
        (JSON_LENGTH, head.len().to_string()),
    ];
    let parts = [head].into_iter().chain(parts).map(Ok::<_, Infallible>);
    Ok((headers, Body::from_stream(stream::iter(parts))).into_response())
}

/// `object` with one more field, whose `items` have been written already.
fn with_array(object: &Value, name: &str, items: String) -> String {
    let object = object.to_string();
    format!("{},\"{name}\":[{items}]}}", &object[..object.len() - 1])
}

/// The JSON library would write `null` for a number that is not finite. Triton's clients read the
/// three words that stand for them here.
fn data(format: Format, raw: &[u8]) -> Result<String, ApiError> {
    let not_text =
        |_| ApiError::new(StatusCode::BAD_REQUEST, "an output is no text; ask for binary_data");
    let mut items = String::new();
    for element in format.elements(raw) {
        items += &match element {
            Element::Bool(value) => value.to_string(),
            Element::Integer(value) => value.to_string(),
            Element::Float(f64::INFINITY) => "Infinity".into(),
            Element::Float(f64::NEG_INFINITY) => "-Infinity".into(),
            Element::Float(value) => format!("{value:?}"),
            Element::Bytes(bytes) => json!(str::from_utf8(bytes).map_err(not_text)?).to_string(),
        };
        items.push(',');
    }
    items.pop();
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_changes_in_json() {
        let numbers = [0.1, -0.0, 1e20, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        let raw = numbers.map(f32::to_le_bytes).concat();
        let want = "0.10000000149011612,-0.0,1.0000000200408773e20,NaN,Infinity,-Infinity";
        assert_eq!(data(Format::Fp32, &raw).unwrap(), want);
    }
}
