//! Large requests to every front, encoded before they are sent so that only the server works then.

mod excesses;

use baton_proto::inference::model_infer_request::InferInputTensor;
use baton_proto::inference::{InferTensorContents, ModelInferRequest};
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest};
use bytes::Bytes;
use prost::Message;
use reqwest::Client;
use serde_json::{Value, json};

pub use self::excesses::{Excess, excesses, strict_server};
use crate::grpc::greedy;
use crate::http::COMPLETIONS;
use crate::{PATIENCE, Server, merged};

pub const GENERATE: &str = "/baton.v1.Inference/Generate";
pub const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";

#[derive(Clone)]
pub struct Call {
    path: &'static str,
    body: Bytes,
    is_grpc: bool,
}

/// An HTTP status or a gRPC code, and the message.
pub type Refusal = (u16, String);

impl Call {
    pub fn http(path: &'static str, body: impl ToString) -> Self {
        Self { path, body: body.to_string().into(), is_grpc: false }
    }

    /// A completion of one token, with `more` fields.
    pub fn completion(more: Value) -> Self {
        Self::http(COMPLETIONS, merged(json!({"prompt": "a", "max_tokens": 1}), more))
    }

    pub fn grpc(path: &'static str, message: &impl Message) -> Self {
        Self::repeated(path, message, 1)
    }

    /// A message whose repeated fields have `times` the elements that those of `message` have.
    pub fn repeated(path: &'static str, message: &impl Message, times: usize) -> Self {
        let bytes = message.encode_to_vec().repeat(times);
        let body = [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat();
        Self { path, body: body.into(), is_grpc: true }
    }

    pub fn front(&self) -> &'static str {
        match self.path {
            INFER => "KServe",
            _ if self.is_grpc => "gRPC",
            _ => "HTTP",
        }
    }
}

/// Sends [`Call`]s to one server, over connections of its own.
pub struct Sender {
    http: (Client, String),
    grpc: (Client, String),
}

impl Sender {
    pub fn new(server: &Server) -> Self {
        let client = || Client::builder().no_proxy().timeout(PATIENCE);
        let (http, grpc) = (client().build(), client().http2_prior_knowledge().build());
        Self {
            http: (http.unwrap(), format!("http://{}", server.http.address)),
            grpc: (grpc.unwrap(), format!("http://{}", server.grpc.address)),
        }
    }

    /// Reads the whole answer. Only a refusal that comes before any of it is seen.
    pub async fn send(&self, call: &Call) -> Result<(), Refusal> {
        let ((client, origin), kind) =
            if call.is_grpc { (&self.grpc, "grpc") } else { (&self.http, "json") };
        let request = client.post(format!("{origin}{}", call.path)).body(call.body.clone());
        let request = request.header("content-type", format!("application/{kind}"));
        let response = request.send().await.unwrap();
        let header = |name| Some(response.headers().get(name)?.to_str().unwrap());
        if let Some((code, message)) = header("grpc-status").zip(header("grpc-message")) {
            return Err((code.parse().unwrap(), message.replace("%20", " ")));
        }
        match response.status().as_u16() {
            200 => {
                response.bytes().await.unwrap();
                Ok(())
            }
            status => Err((status, response.text().await.unwrap())),
        }
    }
}

/// Asks for one token.
pub fn generate(input: Input) -> GenerateRequest {
    GenerateRequest { input: Some(input), ..greedy("", 1) }
}

pub fn chat_of(message: v1::ChatMessage) -> GenerateRequest {
    let chat = v1::Chat { messages: vec![message], ..Default::default() };
    GenerateRequest { input: Some(Input::Chat(chat)), ..Default::default() }
}

/// A batch of `rows` copies of `text`, with these sampling parameters.
pub fn infer(rows: usize, text: &str, parameters: impl ToString) -> ModelInferRequest {
    let tensor = |name: &str, element: String| InferInputTensor {
        name: name.into(),
        datatype: "BYTES".into(),
        shape: vec![rows as i64, 1],
        contents: Some(InferTensorContents {
            bytes_contents: vec![element.into(); rows],
            ..Default::default()
        }),
        ..Default::default()
    };
    let parameters = tensor("sampling_parameters", parameters.to_string());
    let inputs = vec![tensor("text_input", text.into()), parameters];
    ModelInferRequest { inputs, ..Default::default() }
}

/// The schema of an object with this many properties.
pub fn wide_schema(properties: usize) -> Value {
    let property = |index| (format!("p{index}"), json!({"type": "integer"}));
    json!({"type": "object", "properties": Value::from_iter((0..properties).map(property))})
}

/// The schema of this many arrays within each other.
pub fn deep_schema(levels: usize) -> Value {
    (0..levels)
        .fold(json!({"type": "integer"}), |items, _| json!({"type": "array", "items": items}))
}

/// A JSON list of `count` copies of `item`.
pub fn list(item: &str, count: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(count - 1))
}
