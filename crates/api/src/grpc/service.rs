//! The calls of `baton.v1.Inference`.

use baton_gateway::{Gateway, Sessions};
use baton_proto::v1;
use baton_proto::v1::inference_server::Inference;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::{convert, multiplex, pooling};
use crate::access::Caller;
use crate::refusals::{Refusals, with_request_id};
use crate::rpc::{Reply, deadline, given, status, trace};

#[derive(Clone)]
pub struct Service {
    pub gateway: Gateway,
    pub sessions: Sessions,
    pub refusals: Refusals,
}

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = BoxStream<'static, Result<v1::GenerateResponse, Status>>;
    type MultiplexStream = BoxStream<'static, Result<v1::MultiplexResponse, Status>>;

    async fn generate(&self, call: Request<v1::GenerateRequest>) -> Reply<Self::GenerateStream> {
        let sessions = Caller::of(call.extensions())?.sessions(&self.sessions)?;
        let deadline = deadline::of(call.metadata());
        let trace = trace(call.metadata());
        let id = call.get_ref().request_id.clone();
        let refusal = |error| with_request_id(status(error), &id);
        let (place, mut request, fanout) =
            convert::generate_request(call.into_inner()).map_err(refusal)?;
        request.deadline = deadline;
        request.trace = trace;
        let choices = sessions.generate_choices(place, request, fanout).await.map_err(refusal)?;
        Ok(Response::new(convert::responses(choices).map_err(status).boxed()))
    }

    async fn multiplex(
        &self,
        call: Request<Streaming<v1::MultiplexRequest>>,
    ) -> Reply<Self::MultiplexStream> {
        let (sessions, deadline) = (self.sessions.clone(), deadline::of(call.metadata()));
        let refusals = self.refusals.clone();
        let trace = trace(call.metadata());
        let caller = Caller::of(call.extensions())?.clone();
        Ok(Response::new(
            multiplex::serve(sessions, refusals, caller, call.into_inner(), deadline, trace)
                .boxed(),
        ))
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> Reply<v1::EmbedResponse> {
        pooling::embed(&self.gateway, call).await
    }

    async fn score(&self, call: Request<v1::ScoreRequest>) -> Reply<v1::ScoreResponse> {
        pooling::score(&self.gateway, call).await
    }

    async fn rerank(&self, call: Request<v1::RerankRequest>) -> Reply<v1::RerankResponse> {
        pooling::rerank(&self.gateway, call).await
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let v1::TokenizeRequest { model, input, add_special_tokens } = call.into_inner();
        let prompt = convert::tokenize_prompt(input, add_special_tokens).map_err(status)?;
        let done = self.gateway.tokenize(given(model).as_deref(), prompt).await.map_err(status)?;
        let (token_ids, max_model_len) = (done.tokens, done.max_model_len);
        Ok(Response::new(v1::TokenizeResponse { token_ids, max_model_len }))
    }

    async fn detokenize(
        &self,
        call: Request<v1::DetokenizeRequest>,
    ) -> Reply<v1::DetokenizeResponse> {
        let v1::DetokenizeRequest { model, token_ids } = call.into_inner();
        let text = self.gateway.detokenize(given(model).as_deref(), token_ids).await;
        Ok(Response::new(v1::DetokenizeResponse { text: text.map_err(status)? }))
    }

    async fn list_models(
        &self,
        _: Request<v1::ListModelsRequest>,
    ) -> Reply<v1::ListModelsResponse> {
        let served = self.gateway.models().into_iter().map(convert::model);
        let by_name = |name| v1::Model { name, ..v1::Model::default() };
        let models = served.chain(self.gateway.models_at_zero().into_iter().map(by_name)).collect();
        Ok(Response::new(v1::ListModelsResponse { models }))
    }
}
