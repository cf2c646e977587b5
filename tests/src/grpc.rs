//! The generated gRPC clients.

use std::net::SocketAddr;

use baton_net::widened;
use baton_proto::v1::debug_client::DebugClient;
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, GenerateRequest, GenerateResponse, Sampling};
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use crate::PATIENCE;

#[derive(Clone)]
pub struct Grpc {
    pub address: SocketAddr,
    pub channel: Channel,
}

impl Grpc {
    pub async fn connect(address: SocketAddr) -> Self {
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
        // With the default window, h2 hangs up once about 10,000 small frames are unread.
        Self { address, channel: widened(endpoint).connect().await.unwrap() }
    }

    pub fn inference(&self) -> InferenceClient<Channel> {
        InferenceClient::new(self.channel.clone())
    }

    pub fn sessions(&self) -> SessionsClient<Channel> {
        SessionsClient::new(self.channel.clone())
    }

    pub fn debug(&self) -> DebugClient<Channel> {
        DebugClient::new(self.channel.clone())
    }

    /// The whole answer, as one response.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Status> {
        whole(self.inference().generate(request)).await
    }

    pub async fn describe_worker(&self) -> v1::DescribeWorkerResponse {
        let request = v1::DescribeWorkerRequest::default();
        self.debug().describe_worker(request).await.unwrap().into_inner()
    }

    pub async fn describe_cluster(&self) -> v1::DescribeClusterResponse {
        self.debug().describe_cluster(v1::DescribeClusterRequest {}).await.unwrap().into_inner()
    }
}

/// The answer to a call of `Generate`, as one response.
pub async fn whole(
    call: impl Future<Output = Result<Response<Streaming<GenerateResponse>>, Status>>,
) -> Result<GenerateResponse, Status> {
    let answer = async {
        let mut stream = call.await?.into_inner();
        let mut answer = stream.message().await?.expect("an answer has a response");
        while let Some(next) = stream.message().await? {
            append(&mut answer, next);
        }
        Ok(answer)
    };
    tokio::time::timeout(PATIENCE, answer).await.expect("the answer ends")
}

/// Extends an unfinished `answer` by its next response.
pub fn append(answer: &mut GenerateResponse, next: GenerateResponse) {
    assert_eq!(answer.finish_reason(), v1::FinishReason::Unspecified, "the answer had ended");
    answer.text.push_str(&next.text);
    answer.reasoning.push_str(&next.reasoning);
    for delta in next.tool_calls {
        match answer.tool_calls.last_mut().filter(|call| call.index == delta.index) {
            Some(call) => call.arguments.push_str(&delta.arguments),
            None => answer.tool_calls.push(delta),
        }
    }
    answer.token_ids.extend(next.token_ids);
    answer.logprobs.extend(next.logprobs);
    answer.prompt_logprobs.extend(next.prompt_logprobs);
    answer.prompt_token_ids.extend(next.prompt_token_ids);
    match (&mut answer.routed_experts, next.routed_experts) {
        (Some(own), Some(next)) => {
            let positions = own.ids.len() as u32 / (own.layers * own.top_k * own.id_bytes);
            assert_eq!(own.start + positions, next.start, "the experts skip or repeat a position");
            own.ids.extend(next.ids);
        }
        (own, next) => *own = own.take().or(next),
    }
    answer.finish_reason = next.finish_reason;
    answer.stop_reason = next.stop_reason;
    answer.usage = next.usage;
}

/// Asks for exactly `max_tokens` greedy tokens.
pub fn greedy(text: &str, max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        input: Some(Input::Text(text.to_owned())),
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        sampling: Some(Sampling { temperature: Some(0.0), ..Sampling::default() }),
        ..GenerateRequest::default()
    }
}
