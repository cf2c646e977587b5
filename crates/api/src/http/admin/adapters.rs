//! vLLM's `POST /v1/load_lora_adapter` and `POST /v1/unload_lora_adapter`.

use axum::extract::State;
use axum::response::Response;
use baton_gateway::Gateway;
use baton_proto::v1;
use serde_json::json;

use super::parameters::{Parameters, text};
use super::report::report;
use crate::openai::error::ApiError;
use crate::openai::fields::Body;

pub(super) async fn load(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Result<Response, ApiError> {
    let call = body.read(|fields| {
        Ok(v1::LoadAdapterRequest {
            name: text(fields, "lora_name")?,
            source: text(fields, "lora_path")?,
            replace: fields.or_default("load_inplace")?,
        })
    })?;
    let message = format!("the adapter {:?} is loaded", call.name);
    let replies = gateway.load_adapter(parameters.get("model"), call).await?;
    Ok(report(replies, json!({"message": message})))
}

pub(super) async fn unload(
    State(gateway): State<Gateway>,
    parameters: Parameters,
    body: Body,
) -> Result<Response, ApiError> {
    let name = body.read(|fields| text(fields, "lora_name"))?;
    let replies = gateway.unload_adapter(parameters.get("model"), &name).await?;
    Ok(report(replies, json!({"message": format!("the adapter {name:?} is unloaded")})))
}
