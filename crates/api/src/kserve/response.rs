//! From the rows of an answer to tensors.

use std::collections::HashMap;

use baton_core::TokenId;
use baton_gateway::{Chunk, Usage};
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_response::InferOutputTensor;
use baton_proto::inference::{
    InferParameter, InferTensorContents, ModelInferResponse, ModelStreamInferResponse,
};
use baton_text::Part;
use tonic::Status;

use super::model::VERSION;
use super::signature::{Output, Tensor};
use super::tensor;
use crate::openai::logprobs::Ranking;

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
    /// Whether outputs have the form that Triton's vLLM backend gives them, for a request that has
    /// its `return_` inputs.
    pub follows_vllm: bool,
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
        rows: &[Progress],
        history: &[TokenId],
        is_final: bool,
    ) -> ModelInferResponse {
        let mut response = self.empty(is_final);
        for (name, output) in &self.outputs {
            let contents = self.contents(*output, rows, history);
            let size = output.datatype().count(&contents) / rows.len();
            let shape = self.is_batched.then_some(rows.len()).into_iter().chain([size]);
            if self.is_raw {
                response.raw_output_contents.push(tensor::encode(&contents).into());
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

    fn contents(
        &self,
        output: Output,
        rows: &[Progress],
        history: &[TokenId],
    ) -> InferTensorContents {
        let strings = |of: &dyn Fn(&Chunk) -> String| InferTensorContents {
            bytes_contents: rows.iter().map(|row| of(&row.unsent).into()).collect(),
            ..Default::default()
        };
        let numbers = |uint_contents| InferTensorContents { uint_contents, ..Default::default() };
        let usage = rows.iter().map(|row| row.usage(self.follows_vllm));
        let unfinished = if self.follows_vllm { "None" } else { "" };
        match output {
            Output::Text => strings(&|row| row.parts.text()),
            Output::FinishReason => {
                strings(&|row| row.finish.as_ref().map_or(unfinished, |it| it.reason.name()).into())
            }
            Output::PromptTokens => numbers(usage.map(|(prompt, _)| prompt).collect()),
            Output::CompletionTokens => numbers(usage.map(|(_, answer)| answer).collect()),
            Output::History => numbers(history.to_vec()),
            Output::CumulativeLogprob => InferTensorContents {
                fp32_contents: rows.iter().map(|row| row.logprob_sum as f32).collect(),
                ..Default::default()
            },
            Output::Logprobs => strings(&|row| {
                let positions = Vec::from_iter(row.logprobs.iter().map(Ranking));
                serde_json::to_string(&positions).expect("numbers can be the keys of JSON")
            }),
        }
    }
}

/// How far a row has come.
#[derive(Default)]
pub struct Progress {
    /// What it has given since the last response, and its finish once it has one.
    unsent: Chunk,
    /// 0 for a sequence, whose history is counted when the row ends.
    pub prompt_tokens: u32,
    logprob_sum: f64,
}

impl Progress {
    pub fn starting_with(text: String) -> Self {
        let unsent = Chunk { parts: Part::Text(text).into(), ..Chunk::default() };
        Self { unsent, ..Self::default() }
    }

    pub fn add(&mut self, chunk: Chunk) {
        chunk.logprobs.iter().for_each(|it| self.logprob_sum += f64::from(it.chosen.logprob));
        self.unsent.append(chunk);
    }

    pub fn mark_sent(&mut self) {
        self.unsent = Chunk { finish: self.unsent.finish.take(), ..Chunk::default() };
    }

    /// The tokens of the prompt and of the answer.
    fn usage(&self, follows_vllm: bool) -> (u32, u32) {
        let ended = self.unsent.finish.as_ref().map_or(Usage::default(), |finish| finish.usage);
        match follows_vllm {
            true => (ended.prompt_tokens.max(self.prompt_tokens), self.unsent.tokens.len() as u32),
            false => (ended.prompt_tokens, ended.completion_tokens),
        }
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

pub fn finality(is_final: bool) -> HashMap<String, InferParameter> {
    let parameter_choice = Some(ParameterChoice::BoolParam(is_final));
    HashMap::from([("triton_final_response".into(), InferParameter { parameter_choice })])
}
