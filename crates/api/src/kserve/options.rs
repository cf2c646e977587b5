//! A request's parameters, and the sampling parameters of one row.

use std::collections::HashMap;

use baton_gateway::{GenerateRequest, Prompt};
use baton_proto::inference::InferParameter;
use baton_proto::inference::infer_parameter::ParameterChoice;
use prost::Message;
use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};
use tonic::Status;

use super::invalid;
use crate::openai::options::request_from_json;

/// What a client of Triton's vLLM backend gets when it sets no limit.
const MAX_TOKENS_DEFAULT: u32 = 16;
/// A request's parameters are copied for each of its rows.
const PARAMETER_BYTES_MAX: usize = 64 << 10;
/// Triton's sample clients send these as strings.
const NUMBERS: [&str; 13] = [
    "n",
    "best_of",
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "logprobs",
];

#[derive(Clone)]
pub struct Options(Map<String, Value>);

impl Options {
    pub fn from_parameters(parameters: HashMap<String, InferParameter>) -> Result<Self, Status> {
        let bytes: usize = parameters.iter().map(|(name, it)| name.len() + it.encoded_len()).sum();
        if bytes > PARAMETER_BYTES_MAX {
            return Err(invalid(format!(
                "the parameters have {bytes} bytes, and may have {PARAMETER_BYTES_MAX}; send long \
                 ones in sampling_parameters"
            )));
        }
        let entry = |(name, parameter): (String, InferParameter)| {
            let value = match parameter.parameter_choice {
                Some(ParameterChoice::BoolParam(value)) => value.into(),
                Some(ParameterChoice::Int64Param(value)) => value.into(),
                Some(ParameterChoice::Uint64Param(value)) => value.into(),
                Some(ParameterChoice::StringParam(value)) => value.into(),
                Some(ParameterChoice::DoubleParam(value)) if value.is_finite() => value.into(),
                Some(ParameterChoice::DoubleParam(value)) => {
                    return Err(invalid(format!("{name} must be a finite number, not {value}")));
                }
                None => Value::Null,
            };
            Ok((name, value))
        };
        parameters.into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }

    pub fn from_json(json: &[u8]) -> Result<Self, Status> {
        let malformed = |error| invalid(format!("sampling_parameters is no JSON object: {error}"));
        serde_json::from_slice(json).map(Self).map_err(malformed)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Status> {
        let value = self.0.get(name).cloned().unwrap_or_default();
        serde_json::from_value(value).map_err(|error| invalid(format!("{name}: {error}")))
    }

    pub fn is_on(&self, name: &str) -> Result<bool, Status> {
        Ok(self.get(name)? == Some(true))
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    /// The options mean what they do in a request over HTTP.
    pub fn into_request(mut self, prompt: Prompt) -> Result<GenerateRequest, Status> {
        for (_, value) in self.0.iter_mut().filter(|(name, _)| NUMBERS.contains(&name.as_str())) {
            if let Some(number) = value.as_str().and_then(|text| text.parse::<Number>().ok()) {
                *value = number.into();
            }
        }
        let json = Value::Object(self.0).to_string();
        let mut request = request_from_json(prompt, json.as_bytes()).map_err(invalid)?;
        request.max_tokens.get_or_insert(MAX_TOKENS_DEFAULT);
        Ok(request)
    }
}
