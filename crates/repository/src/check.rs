//! Checks a request against its model. Some messages hold Triton's words, which clients match on.

use baton_pt2::{DataType, Tensor};

use crate::binding::{Binding, Source};
use crate::config::{Batching, Settings, TensorSpec};
use crate::{Request, Sequence, SequenceId};

const SEQUENCE_ID_BYTES_MAX: usize = 256;

pub struct Checked {
    pub rows: usize,
    /// In the order of the configuration, and in the package's shapes.
    pub inputs: Vec<Tensor>,
    /// Indices into the configuration's outputs.
    pub outputs: Vec<usize>,
    pub sequence: Option<Sequence>,
}

pub fn check(settings: &Settings, binding: &Binding, request: Request) -> Result<Checked, String> {
    let inputs = inputs(&settings.inputs, request.inputs)?;
    let rows = match settings.max_batch_size {
        Some(max_rows) => rows(&settings.inputs, &inputs, max_rows)?,
        None => 1,
    };
    let shapes = binding.sources.iter().map(|source| match *source {
        Source::Input(index) => Some(&inputs[index].shape[..]),
        Source::State(_) | Source::Control(_) => None,
    });
    binding.check_sizes(settings, &Vec::from_iter(shapes))?;
    let sequence = match settings.batching {
        Batching::Sequence(_) => Some(sequence(settings, request.sequence, rows)?),
        Batching::Dynamic(_) => None,
    };
    Ok(Checked { rows, inputs, outputs: outputs(&settings.outputs, &request.outputs)?, sequence })
}

fn inputs(specs: &[TensorSpec], given: Vec<(String, Tensor)>) -> Result<Vec<Tensor>, String> {
    let mut inputs = vec![None; specs.len()];
    for (name, tensor) in given {
        let index = find(specs, &name, "input")?;
        if inputs[index].replace(input(&specs[index], tensor)?).is_some() {
            return Err(format!("the input {name} is given twice"));
        }
    }
    let missing = |spec: &TensorSpec| format!("the input {} is missing", spec.name());
    inputs.into_iter().zip(specs).map(|(input, spec)| input.ok_or_else(|| missing(spec))).collect()
}

fn input(spec: &TensorSpec, Tensor { datatype, shape, data }: Tensor) -> Result<Tensor, String> {
    let (name, wanted) = (spec.name(), &spec.metadata);
    if datatype != wanted.datatype {
        return Err(format!("{name} is {datatype}, and the model takes {}", wanted.datatype));
    }
    let Some(reshaped) = spec.to_package(&shape).filter(|_| !shape.contains(&0)) else {
        let shape = format!("{shape:?}");
        return Err(format!(
            "{name} has the shape {shape:.256}, and the model takes {:?}",
            wanted.shape
        ));
    };
    if datatype.tensor_bytes(&shape) != Some(data.len()) {
        return Err(format!(
            "{name} has {} bytes, which is not {shape:?} of {datatype}",
            data.len()
        ));
    }
    if datatype == DataType::Bool && data.iter().any(|&byte| byte > 1) {
        return Err(format!("{name} is BOOL, and has a byte that is neither 0 nor 1"));
    }
    Ok(Tensor { datatype, shape: reshaped, data })
}

fn rows(specs: &[TensorSpec], inputs: &[Tensor], max_rows: usize) -> Result<usize, String> {
    let rows = inputs[0].shape[0];
    if let Some(other) = inputs.iter().position(|input| input.shape[0] != rows) {
        return Err(format!(
            "input {} batch size does not match other inputs",
            specs[other].name()
        ));
    }
    if rows > max_rows {
        return Err(format!(
            "the request has {rows} rows, and its batch-size must be <= {max_rows}"
        ));
    }
    Ok(rows)
}

fn sequence(settings: &Settings, given: Option<Sequence>, rows: usize) -> Result<Sequence, String> {
    let has_id = |it: &Sequence| match &it.id {
        SequenceId::Number(id) => *id != 0,
        SequenceId::Text(id) => !id.is_empty(),
    };
    let sequence = given.filter(has_id).ok_or(
        "the model keeps sequences, so sequence_id must be a non-zero or non-empty correlation ID",
    )?;
    if rows != 1 {
        return Err("a request of a sequence must specify batch-size 1".into());
    }
    if matches!(&sequence.id, SequenceId::Text(id) if id.len() > SEQUENCE_ID_BYTES_MAX) {
        return Err(format!("sequence_id has more than {SEQUENCE_ID_BYTES_MAX} bytes"));
    }
    if let Some(control) = settings.controls.iter().find(|it| it.value(Some(&sequence)).is_none()) {
        let datatype = control.tensor.datatype();
        return Err(format!("the model takes its sequence_id as a number that fits {datatype}"));
    }
    Ok(sequence)
}

fn outputs(specs: &[TensorSpec], wanted: &[String]) -> Result<Vec<usize>, String> {
    if wanted.is_empty() {
        return Ok((0..specs.len()).collect());
    }
    let mut outputs = Vec::new();
    for name in wanted {
        let index = find(specs, name, "output")?;
        if outputs.contains(&index) {
            return Err(format!("the output {name} is asked for twice"));
        }
        outputs.push(index);
    }
    Ok(outputs)
}

fn find(specs: &[TensorSpec], name: &str, kind: &str) -> Result<usize, String> {
    specs.iter().position(|spec| spec.name() == name).ok_or_else(|| {
        let names = Vec::from_iter(specs.iter().map(TensorSpec::name)).join(", ");
        format!("the model has no {kind} {name:.256}; its {kind}s are {names}")
    })
}
