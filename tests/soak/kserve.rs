//! Exchanges over KServe's protocol, each made from the body of a completion.

use baton_net::Channel;
use baton_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient as Client;
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_request::InferInputTensor;
use baton_proto::inference::{
    InferParameter, InferTensorContents, ModelInferRequest, ModelInferResponse,
};
use serde_json::Value;
use tonic::Status;

use crate::features::MODEL;

pub async fn batch(channel: Channel, body: Value) -> Result<String, Status> {
    Ok(text(Client::new(channel).model_infer(request(body, 2)).await?.into_inner()))
}

pub async fn stream(channel: Channel, body: Value) -> Result<String, Status> {
    let mut request = request(body, 1);
    let contents = InferTensorContents { bool_contents: vec![true], ..Default::default() };
    request.inputs.push(tensor("stream", "BOOL", 1, contents));
    let mut call = tonic::Request::new(futures::stream::iter([request]));
    call.metadata_mut().insert("triton_grpc_error", "true".parse().unwrap());
    let mut stream = Client::new(channel).model_stream_infer(call).await?.into_inner();
    let mut all = String::new();
    while let Some(message) = stream.message().await? {
        all += &text(message.infer_response.ok_or_else(|| Status::unknown(message.error_message))?);
    }
    Ok(all)
}

pub async fn sequence(channel: Channel, body: Value, id: &str) -> Result<String, Status> {
    let (mut client, mut all) = (Client::new(channel), String::new());
    for flag in ["sequence_start", "sequence_end"] {
        let mut request = request(body.clone(), 1);
        for (name, choice) in [
            ("sequence_id", ParameterChoice::StringParam(id.into())),
            (flag, ParameterChoice::BoolParam(true)),
        ] {
            let parameter = InferParameter { parameter_choice: Some(choice) };
            request.parameters.insert(name.into(), parameter);
        }
        all += &text(client.model_infer(request).await?.into_inner());
    }
    Ok(all)
}

fn request(mut body: Value, rows: usize) -> ModelInferRequest {
    let prompt = body.as_object_mut().unwrap().remove("prompt").unwrap();
    let texts = |name, text: &str| {
        let bytes_contents = vec![text.as_bytes().to_vec(); rows];
        tensor(name, "BYTES", rows, InferTensorContents { bytes_contents, ..Default::default() })
    };
    let inputs = vec![
        texts("text_input", prompt.as_str().unwrap()),
        texts("sampling_parameters", &body.to_string()),
    ];
    ModelInferRequest { model_name: MODEL.into(), inputs, ..Default::default() }
}

fn tensor(
    name: &str,
    datatype: &str,
    rows: usize,
    contents: InferTensorContents,
) -> InferInputTensor {
    InferInputTensor {
        name: name.into(),
        datatype: datatype.into(),
        shape: vec![rows as i64, 1],
        contents: Some(contents),
        ..Default::default()
    }
}

fn text(mut response: ModelInferResponse) -> String {
    let rows = response.outputs.swap_remove(0).contents.unwrap().bytes_contents;
    String::from_utf8(rows.concat()).unwrap()
}
