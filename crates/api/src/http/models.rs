//! `GET /v1/models` and `GET /v1/models/{name}`.

use axum::Json;
use axum::extract::{Path, State};
use baton_gateway::{Error, Gateway, ModelCard};
use serde_json::{Value, json};

use super::error::ApiError;
use super::unix_seconds;

pub(super) async fn list(State(gateway): State<Gateway>) -> Json<Value> {
    let models: Vec<_> = gateway.models().iter().map(describe).collect();
    Json(json!({"object": "list", "data": models}))
}

pub(super) async fn retrieve(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let models = gateway.models();
    if let Some(model) = models.iter().find(|model| model.name == name) {
        return Ok(Json(describe(model)));
    }
    let served = models.into_iter().map(|model| model.name).collect();
    Err(Error::UnknownModel { name, served }.into())
}

fn describe(model: &ModelCard) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": unix_seconds(),
        "owned_by": "baton",
        "max_model_len": model.max_model_len,
    })
}
