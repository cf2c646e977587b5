//! KServe through Triton's Python client and grpcurl, and its sequences in a cluster.

use std::process::Command;

use baton_net::Channel;
use baton_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use baton_proto::inference::{InferParameter, InferTensorContents, ModelInferRequest};
use baton_proto::v1::GetSessionRequest;
use baton_tests::models::{smol, tiny};
use baton_tests::{Cluster, Process, Server, assert_contains, eventually, root, run_client};
use serde_json::{Value, json};
use tonic::Status;

#[tokio::test]
async fn triton_clients_work_unchanged() {
    // With two slots, most of a batch and some sequences have to wait.
    let flags = "--served-model-name smol other --sequence-idle-timeout 10m --max-num-seqs 2";
    let server = Server::serve(smol(), flags).await;
    let address = server.grpc.address.to_string();
    let mut python = Command::new("python3");
    python.arg(root().join("tests/it/triton_client.py")).env("no_proxy", "127.0.0.1");
    assert_contains(&run_client(python.env("KSERVE_ADDRESS", &address)).await, "\nOK");

    let grpcurl = |method: &str, body: Value| {
        let mut grpcurl = Command::new("grpcurl");
        let method = format!("inference.GRPCInferenceService/{method}");
        grpcurl.args(["-plaintext", "-d", &body.to_string(), &address, &method]);
        grpcurl
    };
    // In base64, the text is "1, 2, 3," and the answer "1, 2, 3, 4".
    let infer = |shape: Value| {
        let contents = json!({"bytes_contents": ["MSwgMiwgMyw="]});
        let text = json!({"name": "text_input", "datatype": "BYTES", "shape": shape, "contents": contents});
        let parameters = json!({"top_k": {"int64_param": 1}, "max_tokens": {"uint64_param": 2}});
        json!({"model_name": "smol", "inputs": [text], "parameters": parameters})
    };
    for (method, body, fragment) in [
        ("ModelConfig", json!({"name": "smol"}), "CONTROL_SEQUENCE_CORRID"),
        ("ModelInfer", infer(json!([1, 1])), "MSwgMiwgMywgNA=="),
        ("ModelStreamInfer", infer(json!([1])), "MSwgMiwgMywgNA=="),
        ("ModelStreamInfer", infer(json!([2, 1])), "does not hold 2 elements"),
    ] {
        assert_contains(&run_client(&mut grpcurl(method, body)).await, fragment);
    }
    let mut refused = Process::spawn(&mut grpcurl("ModelInfer", infer(json!([-1, 1]))));
    assert!(!refused.wait().await.success());
    assert_contains(&refused.log(), "InvalidArgument");
    server.wait_until_idle().await;
}

/// Adds the input "a" and `tokens` sampled tokens to the sequence 7, and gives one output.
pub async fn extend(
    gateway: &Server,
    starts: bool,
    tokens: i64,
    output: &str,
) -> Result<InferTensorContents, Status> {
    extend_over(gateway.grpc.channel.clone().into(), starts, tokens, output).await
}

pub async fn extend_over(
    channel: Channel,
    starts: bool,
    tokens: i64,
    output: &str,
) -> Result<InferTensorContents, Status> {
    let contents = InferTensorContents { bytes_contents: vec!["a".into()], ..Default::default() };
    let text = InferInputTensor {
        name: "text_input".into(),
        datatype: "BYTES".into(),
        shape: vec![1, 1],
        contents: Some(contents),
        ..Default::default()
    };
    let parameters = [
        ("sequence_id", ParameterChoice::Uint64Param(7)),
        ("sequence_start", ParameterChoice::BoolParam(starts)),
        ("max_tokens", ParameterChoice::Int64Param(tokens)),
        ("ignore_eos", ParameterChoice::BoolParam(true)),
        ("seed", ParameterChoice::Int64Param(3)),
    ];
    let parameters = parameters
        .map(|(name, value)| (name.into(), InferParameter { parameter_choice: Some(value) }));
    let request = ModelInferRequest {
        inputs: vec![text],
        outputs: vec![InferRequestedOutputTensor { name: output.into(), ..Default::default() }],
        parameters: parameters.into(),
        ..Default::default()
    };
    let mut client = GrpcInferenceServiceClient::new(channel);
    Ok(client.model_infer(request).await?.into_inner().outputs.remove(0).contents.unwrap())
}

/// Adds three tokens in all, and gives the length of the input with its history.
async fn step(gateway: &Server, starts: bool) -> Result<u32, Status> {
    Ok(extend(gateway, starts, 2, "num_input_tokens").await?.uint_contents[0])
}

#[tokio::test]
async fn a_sequence_spans_gateways_until_it_has_been_idle() {
    let cluster = Cluster::start().await;
    let (_worker, patient, hasty) = tokio::join!(
        cluster.worker(tiny(), "--served-model-name tiny"),
        cluster.gateway(1, "--sequence-idle-timeout 10m"),
        cluster.gateway(1, "--sequence-idle-timeout 1s"),
    );
    let first = step(&patient, true).await.unwrap();
    let (a, b) = tokio::join!(step(&patient, false), step(&hasty, false));
    let mut lengths = [a.unwrap(), b.unwrap()];
    lengths.sort_unstable();
    assert_eq!(lengths, [first + 3, first + 6], "one waits for the other");

    // The gateway that starts a sequence gives it its time-out.
    assert_eq!(eventually("it restarts", async || step(&hasty, true).await.ok()).await, first);
    let session = GetSessionRequest { session_id: "kserve/tiny/7".into(), first_turn: 0 };
    let gone = async || patient.grpc.sessions().get_session(session.clone()).await.err();
    assert_eq!(eventually("its session expires", gone).await.code(), tonic::Code::NotFound);
    assert_contains(step(&patient, false).await.unwrap_err().message(), "START flag");
}
