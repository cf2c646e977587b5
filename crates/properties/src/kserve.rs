//! KServe's tensors: both encodings give the rows that were sent, and a damaged request is read or
//! refused as the client's fault.

use arbitrary::{Result, Unstructured};
use baton_gateway::Prompt;
use baton_proto::inference::infer_parameter::ParameterChoice;
use baton_proto::inference::model_infer_request::{InferInputTensor, InferRequestedOutputTensor};
use baton_proto::inference::{InferParameter, InferTensorContents, ModelInferRequest};
use prost::Message;
use tonic::{Code, Status};

use crate::draw;

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "text_input", "stream", "sampling_parameters", "exclude_input_in_output", "max_tokens",
    "history", "RESULT", "INPUT", "__", "ARGS[", "KWARGS[", "]", "0", "2", "é", "sequence_id",
    "sequence_start", "timeout", "temperature", "top_k", "seed", "stop", "logit_bias", "n",
];
const DATATYPES: &[&str] = &["BYTES", "BOOL", "INT32", "UINT32", "FP32"];

/// A prompt and its `max_tokens`.
type Row = (String, u32);

pub fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let row = |input: &mut Unstructured<'_>| {
        Ok((draw::text(input, 3, WORDS)?, input.int_in_range(0..=i32::MAX as u32)?))
    };
    let rows = [vec![row(input)?], draw::list(input, 3, row)?].concat();
    let is_raw = input.arbitrary()?;
    let mut request = request(&rows, is_raw);
    assert_eq!(read(request.clone()).unwrap(), rows);

    if is_raw {
        let mut resized = request.clone();
        let raw = &mut resized.raw_input_contents[input.int_in_range(0..=1)?];
        let (size, mut bytes) = (input.int_in_range(0..=raw.len() + 8)?, raw.to_vec());
        bytes.resize(size, input.arbitrary()?);
        *raw = bytes.into();
        assert_eq!(resized == request, read(resized).is_ok(), "{request:?} at {size} bytes");
    }

    for _ in 0..input.int_in_range(1..=3)? {
        change(input, &mut request, rows.len())?;
    }
    match read(request.clone()) {
        Ok(rows) => assert_eq!(rows.len() as i64, request.inputs[0].shape[0], "{request:?}"),
        Err(status) => assert_eq!(status.code(), Code::InvalidArgument, "{request:?}"),
    }
    Ok(())
}

fn read(request: ModelInferRequest) -> Result<Vec<Row>, Status> {
    let row = |request: baton_gateway::GenerateRequest| match request.prompt {
        Prompt::Text { text, .. } => (text, request.max_tokens.unwrap()),
        other => panic!("a row became {other:?}"),
    };
    Ok(baton_api::kserve_rows(request)?.into_iter().map(row).collect())
}

fn request(rows: &[Row], is_raw: bool) -> ModelInferRequest {
    let texts = rows.iter().map(|row| row.0.clone().into_bytes()).collect();
    let limits = rows.iter().map(|row| row.1 as i32).collect();
    let texts = InferTensorContents { bytes_contents: texts, ..Default::default() };
    let limits = InferTensorContents { int_contents: limits, ..Default::default() };
    let mut request = ModelInferRequest::default();
    add(&mut request, ["text_input", "BYTES"], rows.len(), texts, is_raw);
    add(&mut request, ["max_tokens", "INT32"], rows.len(), limits, is_raw);
    request
}

fn add(
    request: &mut ModelInferRequest,
    [name, datatype]: [&str; 2],
    rows: usize,
    contents: InferTensorContents,
    is_raw: bool,
) {
    if is_raw {
        let mut raw: Vec<_> = contents.int_contents.iter().flat_map(|n| n.to_le_bytes()).collect();
        raw.extend(contents.bool_contents.iter().map(|&flag| u8::from(flag)));
        for element in &contents.bytes_contents {
            raw.extend((element.len() as u32).to_le_bytes().iter().chain(element));
        }
        request.raw_input_contents.push(raw.into());
    }
    request.inputs.push(InferInputTensor {
        name: name.into(),
        datatype: datatype.into(),
        shape: vec![rows as i64, 1],
        contents: (!is_raw).then_some(contents),
        ..Default::default()
    });
}

fn change(
    input: &mut Unstructured<'_>,
    request: &mut ModelInferRequest,
    rows: usize,
) -> Result<()> {
    let (is_raw, mut contents) =
        (!request.raw_input_contents.is_empty(), InferTensorContents::default());
    let at = input.int_in_range(0..=request.inputs.len())?;
    match (input.int_in_range(0..=7)?, request.inputs.get_mut(at)) {
        (0, Some(tensor)) => tensor.name = draw::text(input, 3, WORDS)?,
        (1, Some(tensor)) => tensor.datatype = input.choose(DATATYPES)?.to_string(),
        (2, Some(tensor)) => {
            tensor.shape = draw::list(input, 3, |it| Ok(draw::edgy(it)?.cast_signed()))?;
        }
        (3, _) => {
            contents.bool_contents = (0..rows).map(|_| input.arbitrary()).collect::<Result<_>>()?;
            let name = input.choose(&["stream", "exclude_input_in_output", "return_logprobs"])?;
            add(request, [name, "BOOL"], rows, contents, is_raw);
        }
        (4, _) => {
            contents.bytes_contents = vec![draw::object(input, 1, WORDS)?.to_string().into(); rows];
            add(request, ["sampling_parameters", "BYTES"], rows, contents, is_raw);
        }
        (5, _) => {
            let parameter_choice = Some(match input.int_in_range(0..=3)? {
                0 => ParameterChoice::BoolParam(input.arbitrary()?),
                1 => ParameterChoice::Uint64Param(draw::edgy(input)?),
                2 => ParameterChoice::DoubleParam(input.arbitrary()?),
                _ => ParameterChoice::StringParam(draw::text(input, 2, WORDS)?),
            });
            let name = input.choose(WORDS)?.to_string();
            request.parameters.insert(name, InferParameter { parameter_choice });
        }
        (6, _) => {
            let name = draw::text(input, 3, WORDS)?;
            request.outputs.push(InferRequestedOutputTensor { name, ..Default::default() });
        }
        _ => {
            // A map is encoded in no set order, and a case has to be the same each time.
            let parameters = std::mem::take(&mut request.parameters);
            let mut bytes = request.encode_to_vec();
            draw::damage(input, &mut bytes)?;
            *request = ModelInferRequest::decode(&bytes[..]).unwrap_or_else(|_| request.clone());
            request.parameters.extend(parameters);
        }
    }
    Ok(())
}
