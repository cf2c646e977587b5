//! The inputs that the server supplies to a model with sequences.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use baton_proto::inference::DataType;
use baton_proto::inference::model_sequence_batching::control::Kind;
use baton_proto::inference::model_sequence_batching::initial_state::StateData;
use baton_proto::inference::model_sequence_batching::{self as wire, ControlInput};
use baton_pt2::Tensor;
use bytes::Bytes;

use super::TensorSpec;
use crate::{Sequence, SequenceId};

/// The server holds a state for every sequence.
const STATE_BYTES_MAX: usize = 1 << 30;

/// An input with one element for each row, which tells the model of that row's sequence.
#[derive(Clone, Debug)]
pub struct Control {
    pub tensor: TensorSpec,
    pub signal: Signal,
}

/// A flag has the bytes that stand for false and for true.
#[derive(Clone, Debug)]
pub enum Signal {
    Start([Bytes; 2]),
    End([Bytes; 2]),
    Ready([Bytes; 2]),
    Id,
}

/// An output of one request that is an input of the sequence's next.
#[derive(Clone, Debug)]
pub struct State {
    pub input: TensorSpec,
    pub output: TensorSpec,
    /// For one row.
    pub initial: Tensor,
}

impl Control {
    pub fn new(input: &ControlInput, is_batched: bool) -> Result<Self> {
        let name = &input.name;
        let [control] = &input.control[..] else { bail!("{name} must have exactly one control") };
        let flag = |signal: fn([Bytes; 2]) -> Signal| {
            let (datatype, values) = false_and_true(control).with_context(|| {
                format!("{name} needs two values in one of int32_, fp32_ and bool_false_true")
            })?;
            anyhow::Ok((datatype, signal(values.map(Bytes::from))))
        };
        let (datatype, signal) = match control.kind() {
            Kind::ControlSequenceStart => flag(Signal::Start)?,
            Kind::ControlSequenceEnd => flag(Signal::End)?,
            Kind::ControlSequenceReady => flag(Signal::Ready)?,
            Kind::ControlSequenceCorrid => {
                use DataType::{TypeInt32, TypeInt64, TypeUint32, TypeUint64};
                ensure!(
                    matches!(control.data_type(), TypeInt32 | TypeInt64 | TypeUint32 | TypeUint64),
                    "the data_type of {name} must be an integer of 32 or 64 bits"
                );
                (control.data_type(), Signal::Id)
            }
        };
        Ok(Self { tensor: TensorSpec::new(name, datatype, &[1], is_batched)?, signal })
    }

    /// The element for a row of `sequence`, or for a row with no request. `None` if the sequence's
    /// id does not fit the type.
    pub fn value(&self, sequence: Option<&Sequence>) -> Option<Bytes> {
        let (values, is_true) = match &self.signal {
            Signal::Start(values) => (values, sequence.is_some_and(|it| it.start)),
            Signal::End(values) => (values, sequence.is_some_and(|it| it.end)),
            Signal::Ready(values) => (values, sequence.is_some()),
            Signal::Id => return self.id(sequence.map_or(&SequenceId::Number(0), |it| &it.id)),
        };
        Some(values[usize::from(is_true)].clone())
    }

    fn id(&self, id: &SequenceId) -> Option<Bytes> {
        let (&SequenceId::Number(id), datatype) = (id, self.tensor.datatype()) else { return None };
        let max = match datatype {
            baton_pt2::DataType::Int32 => i32::MAX as u64,
            baton_pt2::DataType::Uint32 => u32::MAX.into(),
            baton_pt2::DataType::Int64 => i64::MAX as u64,
            _ => u64::MAX,
        };
        (id <= max).then(|| Bytes::copy_from_slice(&id.to_le_bytes()[..datatype.element_bytes()]))
    }
}

fn false_and_true(control: &wire::Control) -> Option<(DataType, [Vec<u8>; 2])> {
    let wire::Control { int32_false_true, fp32_false_true, bool_false_true, .. } = control;
    Some(match (&int32_false_true[..], &fp32_false_true[..], &bool_false_true[..]) {
        (&[no, yes], [], []) => (DataType::TypeInt32, [no, yes].map(|it| it.to_le_bytes().into())),
        ([], &[no, yes], []) => (DataType::TypeFp32, [no, yes].map(|it| it.to_le_bytes().into())),
        ([], [], &[no, yes]) => (DataType::TypeBool, [no, yes].map(|it| vec![it.into()])),
        _ => return None,
    })
}

impl State {
    /// `folder` is the model's.
    pub fn new(state: &wire::State, is_batched: bool, folder: &Path) -> Result<Self> {
        let spec = |name| TensorSpec::new(name, state.data_type(), &state.dims, is_batched);
        let (input, output) = (spec(&state.input_name)?, spec(&state.output_name)?);
        let (name, datatype) = (input.name(), input.datatype());
        ensure!(state.initial_state.len() <= 1, "{name} has more than one initial_state");
        let initial = state.initial_state.first();
        // Without one, Triton gives each variable dimension the size 1.
        let default = || state.dims.iter().map(|size| size.abs()).collect();
        let dims: Vec<_> = initial.map_or_else(default, |it| it.dims.clone());
        let sizes = is_batched.then_some(1).into_iter().chain(dims);
        let shape = sizes.map(|size| usize::try_from(size).ok()).collect::<Option<Vec<_>>>();
        let has_type = initial.is_none_or(|it| it.data_type == state.data_type);
        let Some(shape) = shape.filter(|shape| has_type && input.to_package(shape).is_some())
        else {
            bail!(
                "the initial_state of {name} needs the state's data_type, and fixed dims that fit"
            );
        };
        let bytes = datatype.tensor_bytes(&shape).filter(|&bytes| bytes <= STATE_BYTES_MAX);
        let bytes = bytes.with_context(|| format!("{name} takes more than 1 GiB"))?;
        let data = match initial.and_then(|it| it.state_data.as_ref()) {
            Some(StateData::DataFile(file)) => {
                read(&folder.join("initial_state").join(file), bytes)?
            }
            Some(StateData::ZeroData(_)) | None => vec![0; bytes],
        };
        Ok(Self { input, output, initial: Tensor { datatype, shape, data: data.into() } })
    }
}

fn read(path: &Path, bytes: usize) -> Result<Vec<u8>> {
    let name = path.display();
    let data = fs::read(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(data.len() == bytes, "{name} has {} bytes, and its dims need {bytes}", data.len());
    Ok(data)
}
