//! Requests for a repository's models. Raw tensors pass through in both directions uncopied.

use baton_gateway::{Error, Gateway, InferRequest, TraceContext};
use baton_proto::inbound::aside;
use baton_proto::inference::model_infer_request::InferInputTensor;
use baton_proto::inference::model_infer_response::InferOutputTensor;
use baton_proto::inference::{InferTensorContents, ModelInferRequest, ModelInferResponse};
use baton_proto::v1::sequence_step::Id;
use baton_proto::v1::{NamedTensor, SequenceStep, TensorOutputs, TensorRequest};
use prost::Message;
use prost::bytes::Bytes;
use tokio::time::timeout_at;
use tonic::Status;

use super::elements::Format;
use super::line::Ticket;
use super::options::Options;
use super::request::{Call, check_raw_entries, refuse_extensions};
use super::sequence::Step;
use super::{Service, invalid, response};
use crate::access::Caller;
use crate::rpc::{given, status};

/// torch's own limit.
const DIMENSIONS_MAX: usize = 64;

impl Service {
    /// A request of a sequence takes its place in line here, before anything is awaited.
    pub(super) fn infer_tensors(
        &self,
        caller: &Caller,
        wire: ModelInferRequest,
        call: Call,
        trace: &TraceContext,
    ) -> Result<impl Future<Output = Result<ModelInferResponse, Status>> + use<>, Status> {
        let gateway = self.gateway().for_tenant(caller.tenant()?);
        let options = Options::from_parameters(wire.parameters)?;
        let step = Step::read(&wire.model_name, &options)?;
        let tensors = TensorRequest {
            model: wire.model_name.clone(),
            version: version(&wire.model_version)?,
            inputs: inputs(wire.inputs, wire.raw_input_contents)?,
            outputs: (wire.outputs.into_iter())
                .map(|output| refuse_extensions(&output.parameters).map(|()| output.name))
                .collect::<Result<_, _>>()?,
            sequence: step.as_ref().map(sequence_step),
            queue_timeout_micros: options.get("timeout")?.filter(|&micros| micros > 0),
            traceparent: String::new(),
        };
        let (request_id, trace) = (given(wire.id.clone()), trace.clone());
        let request = InferRequest { request_id, trace, deadline: call.deadline, tensors };
        let ticket = step.map(|step| self.sequences.ticket(&gateway, &step));
        let parameters = if call.is_stream { response::finality(true) } else { [].into() };
        let (model_name, id) = (wire.model_name, wire.id);
        let empty = ModelInferResponse { model_name, id, parameters, ..Default::default() };
        Ok(async move { Ok(filled(empty, run(&gateway, request, ticket).await.map_err(status)?)) })
    }
}

/// `None` stands for the highest.
pub fn version(text: &str) -> Result<Option<u64>, Status> {
    let unknown = |_| Status::not_found("a model's version is a number; ask for one or for none");
    (!text.is_empty()).then(|| text.parse().map_err(unknown)).transpose()
}

async fn run(
    gateway: &Gateway,
    request: InferRequest,
    mut ticket: Option<Ticket>,
) -> Result<TensorOutputs, Error> {
    match (&mut ticket, request.deadline) {
        (None, _) => {}
        (Some(ticket), None) => ticket.first().await,
        (Some(ticket), Some(deadline)) => {
            timeout_at(deadline.into(), ticket.first()).await.or(Err(Error::DeadlineExceeded))?;
        }
    }
    gateway.infer(request).await
}

fn sequence_step(step: &Step) -> SequenceStep {
    let text = step.id.as_str().map(|text| Id::Text(text.into()));
    let id = text.or(step.id.as_u64().map(Id::Number));
    SequenceStep { id, start: step.starts, end: step.ends, owner: String::new() }
}

/// The worker checks them against the model.
fn inputs(wire: Vec<InferInputTensor>, raw: Vec<Bytes>) -> Result<Vec<NamedTensor>, Status> {
    check_raw_entries(raw.len(), wire.len())?;
    let mut raw = raw.into_iter();
    wire.into_iter().map(|tensor| input(tensor, raw.next())).collect()
}

fn input(tensor: InferInputTensor, raw: Option<Bytes>) -> Result<NamedTensor, Status> {
    let InferInputTensor { name, datatype, shape, parameters, contents } = tensor;
    refuse_extensions(&parameters)?;
    let refuse = |problem: &str| invalid(format!("the input {name:?} {problem}"));
    let format = Format::of(&datatype)?;
    if format == Format::Bytes {
        return Err(refuse("is BYTES, and a repository's models take only numbers"));
    }
    if shape.len() > DIMENSIONS_MAX {
        return Err(refuse(&format!("has more than {DIMENSIONS_MAX} dimensions")));
    }
    let shape = shape.into_iter().map(u64::try_from).collect::<Result<_, _>>();
    let shape = shape.map_err(|_| refuse("has a negative size in its shape"))?;
    let data = match (raw, contents.filter(|it| *it != InferTensorContents::default())) {
        (Some(_), Some(_)) => {
            return Err(refuse("has contents beside raw_input_contents; use one"));
        }
        (raw, None) => raw.unwrap_or_default(),
        (None, Some(contents)) => aside(contents.encoded_len(), || format.raw(&contents))
            .ok_or_else(|| refuse(&format!("has contents that are not {datatype}; send it raw")))?
            .into(),
    };
    Ok(NamedTensor { name, datatype, shape, data })
}

/// Like Triton, it always sends raw contents.
fn filled(mut response: ModelInferResponse, outputs: TensorOutputs) -> ModelInferResponse {
    response.model_version = outputs.version.to_string();
    for NamedTensor { name, datatype, shape, data } in outputs.tensors {
        let shape = shape.into_iter().map(u64::cast_signed).collect();
        response.outputs.push(InferOutputTensor { name, datatype, shape, ..Default::default() });
        response.raw_output_contents.push(data);
    }
    response
}
