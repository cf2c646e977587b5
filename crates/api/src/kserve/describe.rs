//! What the server says about itself and its language models.

use std::time::Duration;

use baton_proto::inference as wire;
use baton_proto::inference::model_metadata_response::TensorMetadata;
use baton_proto::inference::model_sequence_batching::control::Kind as ControlKind;
use baton_proto::inference::model_sequence_batching::initial_state::StateData;
use baton_proto::inference::model_sequence_batching::{Control, ControlInput, InitialState, State};

use super::model::{Kind, Model, VERSION};
use super::signature::{CONTROLS, Input, Output, STATE_INPUT, Tensor};
use super::tensor::Datatype;

const NAME: &str = "baton";
const EXTENSIONS: [&str; 5] =
    ["model_configuration", "sequence", "parameters", "binary_tensor_data", "statistics"];
/// In a shape, any size.
const ANY: i64 = -1;

pub fn server() -> wire::ServerMetadataResponse {
    wire::ServerMetadataResponse {
        name: NAME.into(),
        version: env!("CARGO_PKG_VERSION").into(),
        extensions: EXTENSIONS.map(Into::into).into(),
    }
}

pub fn metadata(Model { name, kind, .. }: Model) -> wire::ModelMetadataResponse {
    let tensor = |name: &str, datatype: Datatype, size| TensorMetadata {
        name: name.into(),
        datatype: datatype.name().into(),
        shape: if kind.max_batch_size() > 0 { vec![ANY, size] } else { vec![size] },
    };
    wire::ModelMetadataResponse {
        name,
        versions: vec![VERSION.into()],
        platform: NAME.into(),
        inputs: Input::ALL.iter().map(|it| tensor(it.name(), it.datatype(), 1)).collect(),
        outputs: outputs(kind).map(|it| tensor(it.name(), it.datatype(), size(it))).collect(),
    }
}

pub fn config(Model { name, kind, .. }: Model, idle_limit: Duration) -> wire::ModelConfig {
    let input = |&input: &Input| wire::ModelInput {
        name: input.name().into(),
        data_type: input.datatype().code(),
        dims: vec![1],
        optional: input != Input::Text,
        ..Default::default()
    };
    let output = |output: Output| wire::ModelOutput {
        name: output.name().into(),
        data_type: output.datatype().code(),
        dims: vec![size(output)],
        ..Default::default()
    };
    let policy = wire::ModelTransactionPolicy { decoupled: kind == Kind::Decoupled };
    wire::ModelConfig {
        name,
        platform: NAME.into(),
        backend: NAME.into(),
        max_batch_size: kind.max_batch_size() as i32,
        input: Input::ALL.iter().map(input).collect(),
        output: outputs(kind).map(output).collect(),
        sequence_batching: kind.keeps_sequences().then(|| sequence_batching(idle_limit)),
        model_transaction_policy: Some(policy),
        ..Default::default()
    }
}

fn outputs(kind: Kind) -> impl Iterator<Item = Output> {
    Output::ALL.iter().copied().filter(move |&it| it != Output::History || kind.keeps_sequences())
}

fn size(output: Output) -> i64 {
    if output == Output::History { ANY } else { 1 }
}

fn sequence_batching(idle_limit: Duration) -> wire::ModelSequenceBatching {
    let data_type = Output::History.datatype().code();
    let empty = InitialState {
        name: "empty".into(),
        data_type,
        dims: vec![0],
        state_data: Some(StateData::ZeroData(true)),
    };
    wire::ModelSequenceBatching {
        max_sequence_idle_microseconds: idle_limit.as_micros().try_into().unwrap_or(u64::MAX),
        control_input: CONTROLS.map(control_input).into(),
        state: vec![State {
            input_name: STATE_INPUT.into(),
            output_name: Output::History.name().into(),
            data_type,
            dims: vec![ANY],
            initial_state: vec![empty],
            ..Default::default()
        }],
        ..Default::default()
    }
}

fn control_input((name, kind): (&str, ControlKind)) -> ControlInput {
    let control = Control { kind: kind.into(), ..Control::default() };
    let control = match kind {
        ControlKind::ControlSequenceCorrid => {
            Control { data_type: Datatype::Bytes.code(), ..control }
        }
        _ => Control { bool_false_true: vec![false, true], ..control },
    };
    ControlInput { name: name.into(), control: vec![control] }
}
