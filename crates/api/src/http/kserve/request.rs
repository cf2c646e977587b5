//! From the body of an inference request, which is JSON and then any binary tensors, to its message.

use std::collections::HashMap;
use std::fmt::{self, Display};

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, header};
use baton_proto::inbound::aside;
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use baton_proto::inference::{InferParameter, ModelInferRequest};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::Model;
use super::response::{BinaryOutputs, JSON_LENGTH};
use crate::http::REQUEST_ID;
use crate::json::Values;
use crate::kserve::{Element, Format};
use crate::openai::error::ApiError;
use crate::refusals::Reason;

/// Unparsed, since only scalars are allowed, and a parsed array would take many times its size.
type Parameters<'a> = Option<HashMap<String, &'a RawValue>>;

#[derive(Deserialize)]
struct Body<'a> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Parameters<'a>,
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<Output<'a>>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Vec<i64>,
    #[serde(borrow)]
    parameters: Parameters<'a>,
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output<'a> {
    name: String,
    #[serde(borrow)]
    parameters: Parameters<'a>,
}

/// Binary tensors are slices of the body.
pub fn parse(
    model: Model,
    headers: &HeaderMap,
    mut body: Bytes,
) -> Result<(ModelInferRequest, BinaryOutputs), ApiError> {
    if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        let message = "a compressed body is not supported; send it without Content-Encoding";
        let error = ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
        return Err(error.because(Reason::UNSUPPORTED));
    }
    let binary = body.split_off(json_length(headers, body.len())?);
    let (mut request, outputs) = aside(body.len(), || read(&body, binary))?;
    (request.model_name, request.model_version) = (model.name, model.version);
    if request.id.is_empty() {
        request.id.extend(headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()));
    }
    Ok((request, outputs))
}

fn json_length(headers: &HeaderMap, body_bytes: usize) -> Result<usize, ApiError> {
    let Some(given) = headers.get(JSON_LENGTH) else { return Ok(body_bytes) };
    let length = given.to_str().ok().and_then(|text| text.parse().ok());
    length.filter(|length| (1..=body_bytes).contains(length)).ok_or_else(|| {
        malformed(format!(
            "{JSON_LENGTH} must be the length of the JSON that the body begins with, from 1 to \
             {body_bytes}"
        ))
    })
}

fn read(json: &[u8], mut binary: Bytes) -> Result<(ModelInferRequest, BinaryOutputs), ApiError> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    Values::default().add_all_but_scalars(json)?;
    let mut json = serde_json::Deserializer::from_slice(json);
    let body: Body = serde_path_to_error::deserialize(&mut json).map_err(malformed)?;
    json.end().map_err(|error| malformed(format!("{error}; binary tensors need {JSON_LENGTH}")))?;

    let mut request = ModelInferRequest { id: body.id.unwrap_or_default(), ..Default::default() };
    request.parameters = parameters(body.parameters)?;
    for Input { name, datatype, shape, parameters: given, data } in body.inputs {
        let mut parameters = parameters(given)?;
        let raw = match (take(&mut parameters, "binary_data_size"), data) {
            (None, Some(data)) => from_json(data, &datatype),
            (Some(ParameterChoice::Uint64Param(size)), None) if size <= binary.len() as u64 => {
                Ok(binary.split_to(size as usize))
            }
            (Some(_), None) => Err(format!("binary_data_size must be from 0 to {}", binary.len())),
            _ => Err("send either data or the parameter binary_data_size".into()),
        };
        let refuse = |why| ApiError::invalid("inputs", format!("the input {name:?}: {why}"));
        request.raw_input_contents.push(raw.map_err(refuse)?);
        request.inputs.push(InferInputTensor { name, datatype, shape, parameters, contents: None });
    }
    if !binary.is_empty() {
        let message = format!("the body has {} bytes that no input accounts for", binary.len());
        return Err(ApiError::invalid("inputs", message));
    }

    let by_default = switch(&mut request.parameters, "binary_data_output")?.unwrap_or(false);
    let mut outputs = BinaryOutputs { by_default, by_name: HashMap::new() };
    for Output { name, parameters: given } in body.outputs.unwrap_or_default() {
        let mut parameters = parameters(given)?;
        outputs
            .by_name
            .extend(switch(&mut parameters, "binary_data")?.map(|on| (name.clone(), on)));
        request.outputs.push(InferRequestedOutputTensor { name, parameters });
    }
    Ok((request, outputs))
}

fn malformed(problem: impl Display) -> ApiError {
    let message = format!("the body is no inference request: {problem}");
    ApiError::new(StatusCode::BAD_REQUEST, message).because(Reason::MALFORMED)
}

fn parameters(given: Parameters<'_>) -> Result<HashMap<String, InferParameter>, ApiError> {
    let parameter = |(name, value): (String, &RawValue)| {
        let choice = scalar(value.get()).ok_or_else(|| {
            let message = format!("the parameter {name:?} must be a string, a number or a boolean");
            ApiError::invalid("parameters", message)
        })?;
        Ok((name, InferParameter { parameter_choice: Some(choice) }))
    };
    let given = given.into_iter().flatten();
    given.filter(|(_, value)| value.get() != "null").map(parameter).collect()
}

fn scalar(json: &str) -> Option<ParameterChoice> {
    (json.parse().ok().map(ParameterChoice::BoolParam))
        .or_else(|| json.parse().ok().map(ParameterChoice::Uint64Param))
        .or_else(|| json.parse().ok().map(ParameterChoice::Int64Param))
        .or_else(|| json.parse().ok().map(ParameterChoice::DoubleParam))
        .or_else(|| serde_json::from_str(json).ok().map(ParameterChoice::StringParam))
}

fn take(parameters: &mut HashMap<String, InferParameter>, name: &str) -> Option<ParameterChoice> {
    parameters.remove(name)?.parameter_choice
}

fn switch(
    parameters: &mut HashMap<String, InferParameter>,
    name: &str,
) -> Result<Option<bool>, ApiError> {
    match take(parameters, name) {
        None => Ok(None),
        Some(ParameterChoice::BoolParam(is_on)) => Ok(Some(is_on)),
        Some(_) => Err(ApiError::invalid("parameters", format!("{name} must be true or false"))),
    }
}

fn from_json(data: &RawValue, datatype: &str) -> Result<Bytes, String> {
    let format = Format::of(datatype).map_err(|status| status.message().to_owned())?;
    let mut tensor = RawTensor { format, datatype, raw: Vec::new() };
    DeserializeSeed::deserialize(&mut tensor, data).map_err(|error| error.to_string())?;
    Ok(tensor.raw.into())
}

/// Takes in the elements of a flat or nested array as they are parsed.
struct RawTensor<'a> {
    format: Format,
    datatype: &'a str,
    raw: Vec<u8>,
}

impl RawTensor<'_> {
    fn push<E: de::Error>(&mut self, element: Element<'_>) -> Result<(), E> {
        let misfit = || E::custom(format!("data has an element that is no {}", self.datatype));
        self.format.push(element, &mut self.raw).ok_or_else(misfit)
    }
}

impl<'de> DeserializeSeed<'de> for &mut RawTensor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut RawTensor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "elements of {}", self.datatype)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while array.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.push(Element::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push(Element::Integer(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push(Element::Integer(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.push(Element::Float(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.push(Element::Bytes(value.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The raw form of each input.
    fn raw(inputs: &str, binary: &'static [u8]) -> Result<Vec<Bytes>, String> {
        let inputs = inputs.replace("INT16", r#""name": "x", "shape": [], "datatype": "INT16""#);
        let json = format!("\u{feff}{{\"inputs\": [{inputs}]}}");
        let read = read(json.as_bytes(), binary.into()).map_err(|error| error.message)?;
        Ok(read.0.raw_input_contents)
    }

    #[test]
    fn json_and_binary_inputs_may_be_mixed() {
        let binary = r#"{INT16, "parameters": {"binary_data_size": 2}}"#;
        let inputs = format!(r#"{binary}, {{INT16, "data": [[1], [-2]]}}, {binary}"#);
        assert_eq!(raw(&inputs, b"abcd").unwrap(), [&b"ab"[..], b"\x01\0\xfe\xff", b"cd"]);
    }

    #[test]
    fn a_body_that_does_not_add_up_is_refused() {
        let deep = format!(r#"{{INT16, "data": {}{}}}"#, "[".repeat(9999), "]".repeat(9999));
        for (input, binary, want) in [
            (r#"{INT16, "data": [1.5]}"#, &b""[..], "no INT16"),
            (r#"{INT16, "data": [40000]}"#, b"", "no INT16"),
            (r#"{INT16, "data": [null]}"#, b"", "expected elements of INT16"),
            (r#"{INT16, "data": [1]}"#, b"abc", "3 bytes that no input"),
            ("{INT16}", b"", "either data or"),
            (r#"{INT16, "parameters": {"binary_data_size": 3}}"#, b"ab", "from 0 to 2"),
            (r#"{INT16, "parameters": {"binary_data_size": -1}}"#, b"ab", "from 0 to 2"),
            (r#"{INT16, "parameters": {"a": [1]}}"#, b"", "a string, a number"),
            (&deep, b"", "recursion limit"),
        ] {
            let message = raw(input, binary).unwrap_err();
            assert!(message.contains(want), "{message}");
        }
    }
}
