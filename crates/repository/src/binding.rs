//! Matches the tensors of a configuration with those of a package.

use anyhow::{Context, Result, bail, ensure};
use baton_pt2::{Axis, CallSpec, Parameter, Size};

use crate::config::{Settings, TensorSpec};

/// On a CPU, torch picks a convolution's library by whether a batch has this many rows. The package
/// then holds only for batches on the same side as its sample.
const CONVOLUTION_ROWS: usize = 16;
const CONVOLUTION_HINT: &str =
    "; if it has convolutions, turn off torch.backends.mkldnn and nnpack while it compiles";

/// Where one input of the package comes from. Each has an index into that list of [`Settings`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Input(usize),
    State(usize),
    Control(usize),
}

impl Source {
    pub fn spec(self, settings: &Settings) -> &TensorSpec {
        match self {
            Self::Input(index) => &settings.inputs[index],
            Self::State(index) => &settings.states[index].input,
            Self::Control(index) => &settings.controls[index].tensor,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Binding {
    /// For each input of the package.
    pub sources: Vec<Source>,
    /// The package's positions of the outputs, and then of the states.
    pub results: Vec<usize>,
    parameters: Vec<Parameter>,
}

impl Binding {
    pub fn new(settings: &Settings, call: &CallSpec, parameters: &[Parameter]) -> Result<Self> {
        let all = (0..settings.inputs.len()).map(Source::Input);
        let all = all.chain((0..settings.states.len()).map(Source::State));
        let mut sources = vec![None; call.inputs.len()];
        for source in all.chain((0..settings.controls.len()).map(Source::Control)) {
            let spec = source.spec(settings);
            let position = position(spec.name(), &call.inputs, "input")?;
            let (name, path) = (spec.name(), &call.inputs[position]);
            if let Some(other) = sources[position].replace(source) {
                bail!("{} and {name} are both its input {path}", other.spec(settings).name());
            }
            if let Some(parameter) = parameters.get(position) {
                check_parameter(spec, parameter, settings.max_batch_size)?;
            }
        }
        let sources = sources.iter().zip(&call.inputs).map(|(source, path)| {
            source.with_context(|| format!("config.pbtxt lacks its input {path}"))
        });
        let results = settings.outputs.iter().chain(settings.states.iter().map(|it| &it.output));
        let results = results.map(|spec| position(spec.name(), &call.outputs, "output"));
        Ok(Self {
            sources: sources.collect::<Result<_>>()?,
            results: results.collect::<Result<_>>()?,
            parameters: parameters.to_vec(),
        })
    }

    /// Checks variable sizes against what the package was compiled for. `shapes` has an entry for
    /// each of its inputs, which is `None` if that shape is not known yet.
    pub fn check_sizes(
        &self,
        settings: &Settings,
        shapes: &[Option<&[usize]>],
    ) -> Result<(), String> {
        let name = |input: usize| self.sources[input].spec(settings).name();
        for (input, (parameter, shape)) in self.parameters.iter().zip(shapes).enumerate() {
            let sizes = parameter.shape.iter().zip(shape.unwrap_or_default());
            for (dimension, (allowed, &size)) in sizes.enumerate() {
                let found = || format!("dimension {dimension} of {} is {size}", name(input));
                if !(allowed.min..=allowed.max).contains(&size) {
                    return Err(format!("{}, and the model takes {}", found(), describe(allowed)));
                }
                let differs = |axis: &Axis| {
                    shapes[axis.input].is_some_and(|shape| shape[axis.dimension] != size)
                };
                if let Some(axis) = allowed.equals.first()
                    && allowed.equals.iter().all(differs)
                {
                    let (dimension, other) = (axis.dimension, name(axis.input));
                    return Err(format!(
                        "{}, and must equal dimension {dimension} of {other}",
                        found()
                    ));
                }
            }
        }
        Ok(())
    }
}

/// A name is a tensor's path, such as `ARGS[0]`, or ends in its position, as `INPUT__0` does.
fn position(name: &str, paths: &[String], kind: &str) -> Result<usize> {
    let by_path = paths.iter().position(|path| path == name);
    let by_number = || name.rsplit_once("__")?.1.parse().ok().filter(|&it| it < paths.len());
    by_path.or_else(by_number).with_context(|| {
        format!(
            "it has no {kind} {name}; its {kind}s are {}, or by position NAME__0 and so on",
            paths.join(", ")
        )
    })
}

fn check_parameter(
    spec: &TensorSpec,
    parameter: &Parameter,
    max_rows: Option<usize>,
) -> Result<()> {
    let (name, datatype, shape) = (spec.name(), spec.datatype(), &spec.package_shape);
    let compiled = parameter.datatype;
    ensure!(
        datatype == compiled,
        "it takes {name} as {compiled}, and config.pbtxt says {datatype}"
    );
    let fits = |(&size, allowed): (&i64, &Size)| {
        usize::try_from(size).ok().is_none_or(|size| (allowed.min..=allowed.max).contains(&size))
    };
    ensure!(
        shape.len() == parameter.shape.len() && shape.iter().zip(&parameter.shape).all(fits),
        "it takes {name} in the shape [{}], and config.pbtxt gives it {shape:?}",
        Vec::from_iter(parameter.shape.iter().map(describe)).join(", ")
    );
    if let (Some(max_rows), Some(rows)) = (max_rows, parameter.shape.first()) {
        let is_cut = rows.max == CONVOLUTION_ROWS - 1 || rows.min == CONVOLUTION_ROWS;
        let hint = if is_cut { CONVOLUTION_HINT } else { "" };
        ensure!(
            rows.min <= 1 && max_rows <= rows.max,
            "max_batch_size is {max_rows}, but it takes {} rows of {name}; lower that, or \
             export it with a dynamic first dimension from 1 to {max_rows}{hint}",
            describe(rows)
        );
    }
    Ok(())
}

fn describe(size: &Size) -> String {
    match (size.min, size.max) {
        (min, max) if min == max => min.to_string(),
        (min, usize::MAX) => format!("{min} or more"),
        (min, max) => format!("{min} to {max}"),
    }
}
