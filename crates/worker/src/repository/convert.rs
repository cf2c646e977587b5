//! Between the repository's types and those on the wire. A tensor's data is never copied.

use std::time::{Duration, SystemTime};

use baton_proto::inference::model_metadata_response::TensorMetadata;
use baton_proto::inference::{
    InferBatchStatistics, InferStatistics, ModelStatistics, StatisticDuration,
};
use baton_proto::v1::sequence_step::Id;
use baton_proto::v1::tensor_failure::Kind;
use baton_proto::v1::{self, NamedTensor, TensorFailure};
use baton_repository::{
    Compute, DataType, Error, ErrorKind, Model, Request, Response, Sequence, SequenceId, Tally,
    Tensor,
};

pub fn request(wire: v1::TensorRequest) -> Result<Request, TensorFailure> {
    let input = |NamedTensor { name, datatype, shape, data }| {
        let datatype = DataType::from_name(&datatype).ok_or_else(|| TensorFailure {
            kind: Kind::Invalid.into(),
            message: format!("this worker does not know the datatype {datatype:?}"),
        })?;
        let shape = shape.into_iter().map(|size| size as usize).collect();
        Ok((name, Tensor { datatype, shape, data }))
    };
    let sequence = |v1::SequenceStep { id, start, end, owner }| {
        let id = match id.unwrap_or(Id::Number(0)) {
            Id::Number(id) => SequenceId::Number(id),
            Id::Text(id) => SequenceId::Text(id),
        };
        Sequence { owner, id, start, end }
    };
    Ok(Request {
        inputs: wire.inputs.into_iter().map(input).collect::<Result<_, _>>()?,
        outputs: wire.outputs,
        sequence: wire.sequence.map(sequence),
        // The gateway cancels the call at the client's deadline.
        deadline: None,
        timeout: wire.queue_timeout_micros.map(Duration::from_micros),
    })
}

pub fn outputs(version: u64, response: Response) -> v1::TensorOutputs {
    let output = |(name, Tensor { datatype, shape, data })| NamedTensor {
        name,
        datatype: datatype.name().into(),
        shape: shape.into_iter().map(|size| size as u64).collect(),
        data,
    };
    let tensors = response.outputs.into_iter().map(output).collect();
    v1::TensorOutputs { version, tensors, queue_micros: response.queued.as_micros() as u64 }
}

pub fn failure(Error { kind, message }: Error) -> TensorFailure {
    let kind = match kind {
        ErrorKind::Invalid => Kind::Invalid,
        ErrorKind::NotFound => Kind::NotFound,
        ErrorKind::Overloaded => Kind::Overloaded,
        ErrorKind::DeadlineExceeded => Kind::DeadlineExceeded,
        ErrorKind::Unavailable => Kind::Crashed,
        ErrorKind::SequenceLost => Kind::SequenceLost,
        ErrorKind::Failed => Kind::Failed,
    };
    TensorFailure { kind: kind.into(), message }
}

pub fn description(model: &Model) -> v1::TensorModel {
    let metadata = |tensor: &baton_repository::TensorMetadata| TensorMetadata {
        name: tensor.name.clone(),
        datatype: tensor.datatype.name().into(),
        shape: tensor.shape.clone(),
    };
    v1::TensorModel {
        name: model.name().into(),
        version: model.version(),
        config: Some(model.config().clone()),
        inputs: model.inputs().iter().map(metadata).collect(),
        outputs: model.outputs().iter().map(metadata).collect(),
    }
}

pub fn load(model: &Model) -> v1::TensorModelLoad {
    let statistics = model.statistics();
    v1::TensorModelLoad {
        ready: model.is_ready(),
        requests: statistics.pending_requests as u32,
        sequences: statistics.live_sequences as u32,
    }
}

pub fn statistics(model: &Model) -> ModelStatistics {
    let all = model.statistics();
    let tally =
        |it: Tally| Some(StatisticDuration { count: it.count, ns: it.total.as_nanos() as u64 });
    let batch = |(&rows, compute): (&usize, &Compute)| InferBatchStatistics {
        batch_size: rows as u64,
        compute_input: tally(compute.input),
        compute_infer: tally(compute.infer),
        compute_output: tally(compute.output),
    };
    let last = all.last_inference.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    ModelStatistics {
        name: model.name().into(),
        version: model.version().to_string(),
        last_inference: last.unwrap_or_default().as_millis() as u64,
        inference_count: all.inference_count,
        execution_count: all.execution_count,
        inference_stats: Some(InferStatistics {
            success: tally(all.success),
            fail: tally(all.fail),
            queue: tally(all.queue),
            compute_input: tally(all.compute.input),
            compute_infer: tally(all.compute.infer),
            compute_output: tally(all.compute.output),
            cache_hit: tally(Tally::default()),
            cache_miss: tally(Tally::default()),
        }),
        batch_stats: all.batches.iter().map(batch).collect(),
    }
}
