//! From the rows of an answer to tensors.

use std::collections::HashMap;

use baton_core::TokenId;
use baton_gateway::{Chunk, Usage};
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_response::InferOutputTensor;
use baton_proto::inference::{
    InferParameter, InferTensorContents, ModelInferResponse, ModelStreamInferResponse,
};
use tonic::Status;

use super::model::VERSION;
use super::signature::{Output, Tensor};
use super::tensor;

/// What all responses to a request have in common.
pub struct Layout {
    pub model: String,
    pub id: String,
    pub outputs: Vec<(String, Output)>,
    /// Whether tensors have a first dimension, as the inputs had.
    pub is_batched: bool,
    /// Whether elements go in raw contents, as the inputs' did.
    pub is_raw: bool,
    pub is_stream: bool,
}

impl Layout {
    pub fn wants_history(&self) -> bool {
        self.outputs.iter().any(|&(_, output)| output == Output::History)
    }

    /// A response without outputs.
    pub fn empty(&self, is_final: bool) -> ModelInferResponse {
        ModelInferResponse {
            model_name: self.model.clone(),
            model_version: VERSION.into(),
            id: self.id.clone(),
            parameters: if self.is_stream { finality(is_final) } else { HashMap::new() },
            ..Default::default()
        }
    }

    pub fn response(
        &self,
        rows: &[Chunk],
        history: &[TokenId],
        is_final: bool,
    ) -> ModelInferResponse {
        let mut response = self.empty(is_final);
        for (name, output) in &self.outputs {
            let contents = contents(*output, rows, history);
            let size = output.datatype().count(&contents) / rows.len();
            let shape = self.is_batched.then_some(rows.len()).into_iter().chain([size]);
            if self.is_raw {
                response.raw_output_contents.push(tensor::encode(&contents));
            }
            response.outputs.push(InferOutputTensor {
                name: name.clone(),
                datatype: output.datatype().name().into(),
                shape: shape.map(|size| size as i64).collect(),
                parameters: HashMap::new(),
                contents: (!self.is_raw).then_some(contents),
            });
        }
        response
    }
}

fn contents(output: Output, rows: &[Chunk], history: &[TokenId]) -> InferTensorContents {
    let strings = |of: fn(&Chunk) -> String| InferTensorContents {
        bytes_contents: rows.iter().map(|row| of(row).into()).collect(),
        ..Default::default()
    };
    let numbers = |uint_contents| InferTensorContents { uint_contents, ..Default::default() };
    let usage = rows.iter().map(|row| row.finish.as_ref().map_or(Usage::default(), |it| it.usage));
    match output {
        Output::Text => strings(|row| row.parts.text()),
        Output::FinishReason => {
            strings(|row| row.finish.as_ref().map_or("", |it| it.reason.name()).into())
        }
        Output::PromptTokens => numbers(usage.map(|usage| usage.prompt_tokens).collect()),
        Output::CompletionTokens => numbers(usage.map(|usage| usage.completion_tokens).collect()),
        Output::History => numbers(history.to_vec()),
    }
}

pub fn streamed(response: ModelInferResponse) -> ModelStreamInferResponse {
    ModelStreamInferResponse { error_message: String::new(), infer_response: Some(response) }
}

/// Ends the request `id` and leaves its stream open.
pub fn failure(id: &str, status: &Status) -> ModelStreamInferResponse {
    let last =
        ModelInferResponse { id: id.into(), parameters: finality(true), ..Default::default() };
    ModelStreamInferResponse { error_message: status.message().into(), ..streamed(last) }
}

fn finality(is_final: bool) -> HashMap<String, InferParameter> {
    let parameter_choice = Some(ParameterChoice::BoolParam(is_final));
    HashMap::from([("triton_final_response".into(), InferParameter { parameter_choice })])
}
