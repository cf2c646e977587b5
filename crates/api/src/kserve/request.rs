//! From tensors to one of the gateway's requests for each row.
//! Triton's clients match on parts of the messages here, so those keep Triton's words.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use baton_gateway::{GenerateRequest, Prompt, check_request_id};
use baton_proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use baton_proto::inference::{InferTensorContents, ModelInferRequest};
use prost::bytes::Bytes;
use tonic::Status;

use super::invalid;
use super::model::{Kind, Model};
use super::options::Options;
use super::response::Layout;
use super::sequence::Step;
use super::signature::{CONTROLS, Input, Output, STATE_INPUT, Tensor};
use crate::json::Values;
use crate::rpc::status;

/// The call that a request came on.
#[derive(Clone, Copy)]
pub struct Call {
    pub is_stream: bool,
    pub deadline: Option<Instant>,
}

/// A request that has passed every check that needs no tokenizer.
pub struct Job {
    pub rows: Vec<Row>,
    pub step: Option<Step>,
    /// Whether text is sent as it comes.
    pub streams: bool,
    /// Whether the end gets a response of its own, without outputs.
    pub ends_empty: bool,
    pub layout: Layout,
}

pub struct Row {
    pub request: GenerateRequest,
    /// What the row's text begins with: its input, or nothing.
    pub echo: String,
}

pub fn parse(model: Model, wire: ModelInferRequest, call: Call) -> Result<Job, Status> {
    check_request_id(&wire.id).map_err(status)?;
    let is_raw = !wire.raw_input_contents.is_empty();
    let inputs = Inputs::read(wire.inputs, wire.raw_input_contents, model.kind)?;
    let parameters = Options::from_parameters(wire.parameters)?;
    let step = Step::of_text(&model, &parameters, inputs.rows())?;
    let returns = inputs.returns()?;
    let outputs = outputs(wire.outputs, returns.as_deref(), step.is_some())?;
    let is_scored = |&(_, it): &(_, _)| matches!(it, Output::CumulativeLogprob | Output::Logprobs);
    let has_logprobs = outputs.iter().any(is_scored);

    let streams = inputs.switch(Input::Stream)?.unwrap_or(false);
    let is_decoupled = streams || model.kind == Kind::Decoupled;
    if streams && !model.kind.streams() {
        return Err(invalid(format!("this model does not stream; use {:?}", model.served)));
    }
    if is_decoupled && !call.is_stream {
        return Err(Status::unimplemented(
            "ModelInfer has one response, which does not suit a decoupled model or stream = true; \
             use ModelStreamInfer",
        ));
    }

    let timeout = parameters.get("timeout")?.filter(|&micros| micros > 0);
    let timeout = timeout.and_then(|n| Instant::now().checked_add(Duration::from_micros(n)));
    let row = |index| {
        let mut row = inputs.row(index, &parameters, streams)?;
        row.request.logprobs = has_logprobs.then(|| row.request.logprobs.unwrap_or(0));
        row.request.model = Some(model.served.clone());
        row.request.request_id = Some(wire.id.clone()).filter(|id| !id.is_empty());
        row.request.deadline = call.deadline.into_iter().chain(timeout).min();
        Ok(row)
    };
    let rows = (0..inputs.rows()).map(row).collect::<Result<_, Status>>()?;
    let ends_empty = is_decoupled && parameters.is_on("triton_enable_empty_final_response")?;
    let (model, id, is_batched) = (model.name, wire.id, inputs.batch.is_some());
    let (is_stream, follows_vllm) = (call.is_stream, returns.is_some());
    let layout = Layout { model, id, outputs, is_batched, is_raw, is_stream, follows_vllm };
    Ok(Job { rows, step, streams, ends_empty, layout })
}

/// What a KServe request on a stream asks of a model, row by row. It needs no server.
pub fn rows(wire: ModelInferRequest) -> Result<Vec<GenerateRequest>, Status> {
    let name = wire.model_name.clone();
    let model = Model { served: name.clone(), name, kind: Kind::Any };
    let job = parse(model, wire, Call { is_stream: true, deadline: None })?;
    Ok(job.rows.into_iter().map(|row| row.request).collect())
}

/// Each under the name that the client gave it. `returns` counts only if it names none.
fn outputs(
    asked: Vec<InferRequestedOutputTensor>,
    returns: Option<&[Output]>,
    in_sequence: bool,
) -> Result<Vec<(String, Output)>, Status> {
    if asked.is_empty() {
        let usual = [Output::FinishReason, Output::PromptTokens, Output::CompletionTokens];
        let outputs = [Output::Text].iter().chain(returns.unwrap_or(&usual));
        return Ok(outputs.map(|&output| (output.name().into(), output)).collect());
    }
    let mut outputs = Vec::new();
    for InferRequestedOutputTensor { name, parameters } in asked {
        let output = Output::resolve(&name)?;
        if output == Output::History && !in_sequence {
            return Err(invalid("only a sequence has a history; set sequence_id"));
        }
        if outputs.iter().any(|&(_, earlier)| earlier == output) {
            return Err(invalid(format!("the output {} is asked for twice", output.name())));
        }
        refuse_extensions(&parameters)?;
        outputs.push((name, output));
    }
    Ok(outputs)
}

pub fn check_raw_entries(entries: usize, inputs: usize) -> Result<(), Status> {
    match entries == 0 || entries == inputs {
        true => Ok(()),
        false => {
            Err(invalid(format!("raw_input_contents has {entries} entries for {inputs} inputs")))
        }
    }
}

pub fn refuse_extensions<T>(parameters: &HashMap<String, T>) -> Result<(), Status> {
    let lacking = ["shared_memory_region", "classification"];
    match lacking.into_iter().find(|&name| parameters.contains_key(name)) {
        Some(name) => Err(invalid(format!("{name} is not supported; use plain tensors"))),
        None => Ok(()),
    }
}

/// Tensors with one element for each row, `text_input` among them.
struct Inputs {
    tensors: HashMap<Input, InferTensorContents>,
    /// The first dimension, if there is one.
    batch: Option<usize>,
}

impl Inputs {
    fn read(wire: Vec<InferInputTensor>, raw: Vec<Bytes>, kind: Kind) -> Result<Self, Status> {
        check_raw_entries(raw.len(), wire.len())?;
        let mut inputs = Self { tensors: HashMap::new(), batch: None };
        for (index, tensor) in wire.into_iter().enumerate() {
            let (input, batch) = (resolve(&tensor)?, batch_size(&tensor, kind)?);
            let (name, rows) = (input.name(), batch.unwrap_or(1));
            if index > 0 && rows != inputs.rows() {
                return Err(invalid(format!("{name}: batch size does not match other inputs")));
            }
            inputs.batch = inputs.batch.or(batch);
            let contents = contents(input, tensor.contents, raw.get(index), rows)?;
            if inputs.tensors.insert(input, contents).is_some() {
                return Err(invalid(format!("the input {name} is given twice")));
            }
        }
        if !inputs.tensors.contains_key(&Input::Text) {
            return Err(invalid("the input text_input is missing"));
        }
        let mut values = Values::default();
        let options = inputs.tensors.get(&Input::SamplingParameters).into_iter();
        let mut rows = options.flat_map(|tensor| &tensor.bytes_contents);
        rows.try_for_each(|json| values.add(json)).map_err(status)?;
        Ok(inputs)
    }

    fn rows(&self) -> usize {
        self.batch.unwrap_or(1)
    }

    /// An input that is true or false for the whole request.
    fn switch(&self, input: Input) -> Result<Option<bool>, Status> {
        let Some(tensor) = self.tensors.get(&input) else { return Ok(None) };
        match [true, false].map(|value| tensor.bool_contents.contains(&value)) {
            [true, true] => Err(invalid(format!("{} must be the same in every row", input.name()))),
            [is_on, _] => Ok(Some(is_on)),
        }
    }

    /// The outputs that the `return_` inputs ask for, if there is any such input.
    fn returns(&self) -> Result<Option<Vec<Output>>, Status> {
        let mut outputs = None;
        for &output in Output::ALL {
            if let Some(is_on) = self.switch(Input::Return(output))? {
                outputs.get_or_insert_with(Vec::new).extend(is_on.then_some(output));
            }
        }
        Ok(outputs)
    }

    fn row(&self, row: usize, parameters: &Options, streams: bool) -> Result<Row, Status> {
        let tensor = |input| self.tensors.get(&input);
        let text = str::from_utf8(&self.tensors[&Input::Text].bytes_contents[row])
            .map_err(|error| invalid(format!("text_input is not UTF-8 in row {row}: {error}")))?;
        let excludes = tensor(Input::ExcludePrompt).map_or(streams, |it| it.bool_contents[row]);
        if streams && !excludes {
            return Err(invalid("exclude_input_in_output cannot be false when stream is true"));
        }
        let json = tensor(Input::SamplingParameters).map(|it| &it.bytes_contents[row]);
        let mut options = match json.filter(|json| !json.is_empty()) {
            Some(json) => Options::from_json(json)?,
            None => parameters.clone(),
        };
        if let Some(limits) = tensor(Input::MaxTokens) {
            options.set("max_tokens", limits.int_contents[row]);
        }
        let echo = if excludes { "" } else { text }.to_owned();
        Ok(Row { request: options.into_request(Prompt::text(text))?, echo })
    }
}

fn resolve(tensor: &InferInputTensor) -> Result<Input, Status> {
    let name = &tensor.name;
    let stem = name.rsplit_once("__").map_or(name.as_str(), |(stem, _)| stem);
    if stem == STATE_INPUT || CONTROLS.iter().any(|&(control, _)| control == stem) {
        return Err(invalid(format!(
            "the server fills the input {stem}; send the parameters sequence_id, sequence_start \
             and sequence_end"
        )));
    }
    refuse_extensions(&tensor.parameters)?;
    let input = Input::resolve(name)?;
    let (wanted, given) = (input.datatype().name(), &tensor.datatype);
    if given != wanted {
        return Err(invalid(format!("{} must be {wanted}, not {given:?}", input.name())));
    }
    Ok(input)
}

fn batch_size(tensor: &InferInputTensor, kind: Kind) -> Result<Option<usize>, Status> {
    let (name, max) = (&tensor.name, kind.max_batch_size());
    match (&tensor.shape[..], kind) {
        ([1], Kind::Any | Kind::Decoupled) => Ok(None),
        (&[rows @ 1..=i64::MAX, 1], _) if max > 0 => match usize::try_from(rows) {
            Ok(rows) if rows <= max => Ok(Some(rows)),
            _ => Err(invalid(format!("batch-size must be <= {max}, but {name} has {rows} rows"))),
        },
        (shape, _) => {
            let wanted = if max > 0 { "[B, 1] for B rows" } else { "[1]" };
            Err(invalid(format!("unexpected shape for {name}: send {wanted}, not {shape:?}")))
        }
    }
}

fn contents(
    input: Input,
    typed: Option<InferTensorContents>,
    raw: Option<&Bytes>,
    rows: usize,
) -> Result<InferTensorContents, Status> {
    let (name, datatype) = (input.name(), input.datatype());
    let typed = typed.filter(|contents| *contents != InferTensorContents::default());
    let contents = match (typed, raw) {
        (Some(_), Some(_)) => {
            return Err(invalid(format!("{name} has contents beside raw_input_contents; use one")));
        }
        (None, Some(raw)) => datatype.decode(raw, rows),
        (typed, None) => typed.filter(|contents| datatype.count(contents) == rows),
    };
    let datatype = datatype.name();
    contents.ok_or_else(|| invalid(format!("{name} does not hold {rows} elements of {datatype}")))
}
