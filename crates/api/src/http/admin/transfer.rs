//! vLLM's routes for weights that a trainer broadcasts over NCCL.

use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use baton_gateway::{Gateway, WeightsSource, WeightsUpdate};
use baton_proto::v1::{self, join_trainer_request::Rendezvous};
use serde_json::json;

use super::parameters::{Parameters, text};
use super::report::report;
use super::{Reply, update_weights};
use crate::openai::error::ApiError;
use crate::openai::fields::{Body, Fields};

const BUFFER_BYTES_DEFAULT: u64 = 1 << 30;
/// Tensors start at multiples of this.
const BUFFER_BYTES_MIN: u64 = 16;
const NCCL_ID_BYTES: usize = 128;

pub(super) async fn world_size(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.check_can_join(v1::CheckCanJoinRequest {}).await
    });
    let replies = replies.await?;
    let workers = replies.len();
    Ok(report(replies, json!({"world_size": workers})))
}

pub(super) async fn init(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Reply {
    let call = body.read(|fields| read_init(&fields.nested("init_info", &[])?))?;
    let replies = gateway.join_trainer(parameters.get("model"), call).await?;
    Ok(report(replies, json!({"message": "the workers have joined the trainer"})))
}

pub(super) async fn start(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.start_transfer(v1::StartTransferRequest {}).await
    });
    Ok(report(replies.await?, json!({"message": "the workers await tensors"})))
}

pub(super) async fn receive(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Reply {
    let call = body.read(|fields| read_update(&fields.nested("update_info", &[])?))?;
    let replies = gateway.receive_weights(parameters.get("model"), call).await?;
    Ok(report(replies, json!({"message": "the workers have the tensors"})))
}

pub(super) async fn finish(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Reply {
    let update = body.or_empty_object().read(|fields| {
        fields.refuse(&[("baseline", &[])])?;
        Ok(WeightsUpdate {
            source: WeightsSource::Trainer,
            abort_requests: fields.or_default("abort_all_requests")?,
            keep_paused: fields.or_default("keep_pause")?,
        })
    })?;
    update_weights(&gateway, parameters.get("model"), update).await
}

pub(super) async fn shut_down(State(gateway): State<Gateway>, parameters: Parameters) -> Reply {
    let replies = gateway.on_workers(parameters.get("model"), |mut worker| async move {
        worker.leave_trainer(v1::LeaveTrainerRequest {}).await
    });
    Ok(report(replies.await?, json!({"message": "the workers have left the trainer"})))
}

fn read_init(info: &Fields) -> Result<v1::JoinTrainerRequest, ApiError> {
    let has_store = info.optional::<String>("master_address")?.is_some();
    let rendezvous = match info.optional::<String>("nccl_unique_id_b64")? {
        None => Rendezvous::Store(v1::TrainerStore {
            host: text(info, "master_address")?,
            port: info.required::<u16>("master_port")?.into(),
        }),
        Some(id) => {
            let id = BASE64_STANDARD.decode(id).ok().filter(|it| it.len() == NCCL_ID_BYTES);
            let message = "nccl_unique_id_b64 must be 128 bytes in base64, and takes the place of \
                           master_address and master_port";
            let id = id.filter(|_| !has_store);
            Rendezvous::NcclId(id.ok_or_else(|| ApiError::invalid("nccl_unique_id_b64", message))?)
        }
    };
    let trainer_ranks = info.required::<u16>("rank_offset")?.into();
    if trainer_ranks == 0 {
        let message = "rank_offset counts the trainer's ranks, and must be at least 1";
        return Err(ApiError::invalid("rank_offset", message));
    }
    Ok(v1::JoinTrainerRequest {
        rendezvous: Some(rendezvous),
        rank: 0,
        trainer_ranks,
        world_size: info.required("world_size")?,
        packed_buffer_bytes: buffer_bytes(info)?,
    })
}

fn read_update(info: &Fields) -> Result<v1::ReceiveWeightsRequest, ApiError> {
    let names: Vec<String> = info.or_default("names")?;
    let dtypes: Vec<String> = info.or_default("dtype_names")?;
    let shapes: Vec<Vec<u64>> = info.or_default("shapes")?;
    if [dtypes.len(), shapes.len()] != [names.len(); 2] {
        return Err(ApiError::invalid(
            "names",
            "names, dtype_names and shapes must have one length",
        ));
    }
    let tensor = |((name, dtype), shape)| v1::SentTensor { name, dtype, shape };
    Ok(v1::ReceiveWeightsRequest {
        tensors: names.into_iter().zip(dtypes).zip(shapes).map(tensor).collect(),
        src: info.or_default("src")?,
        whole_buffer_bytes: buffer_bytes(info)?,
    })
}

/// 0 unless the tensors are packed.
fn buffer_bytes(info: &Fields) -> Result<u64, ApiError> {
    const NAME: &str = "packed_buffer_size_bytes";
    match (info.or_default("packed")?, info.optional(NAME)?.unwrap_or(BUFFER_BYTES_DEFAULT)) {
        (false, _) => Ok(0),
        (true, ..BUFFER_BYTES_MIN) => {
            Err(ApiError::invalid(NAME, format!("{NAME} must be at least {BUFFER_BYTES_MIN}")))
        }
        (true, bytes) => Ok(bytes),
    }
}
