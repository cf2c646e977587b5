//! `GET /v1/models` and `GET /v1/models/{name}`.

use axum::Json;
use axum::extract::{Path, State};
use baton_gateway::{Gateway, ModelCard};
use serde_json::{Value, json};

use super::unix_seconds;
use crate::openai::error::ApiError;

pub(super) async fn list(State(gateway): State<Gateway>) -> Json<Value> {
    let served = gateway.models().into_iter().map(|it| describe(&it.name, Some(&it)));
    let at_zero = gateway.models_at_zero().into_iter().map(|name| describe(&name, None));
    Json(json!({"object": "list", "data": Value::from_iter(served.chain(at_zero))}))
}

pub(super) async fn retrieve(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let card = match gateway.models().into_iter().find(|model| model.name == name) {
        None if gateway.models_at_zero().contains(&name) => None,
        // It says whether the model is unknown or has lost its workers.
        None => Some(gateway.card(Some(&name))?),
        listed => listed,
    };
    Ok(Json(describe(&name, card.as_ref())))
}

/// Only a worker knows a model's context.
fn describe(name: &str, card: Option<&ModelCard>) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": unix_seconds(),
        "owned_by": "baton",
        "max_model_len": card.map(|card| card.max_model_len),
        "parent": card.and_then(|card| card.parent.as_ref()),
    })
}
