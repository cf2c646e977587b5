//! `GET /version` and `GET /openapi.json`.

use axum::Json;
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// `tests/it/openapi.py` holds it to what a server does.
const OPENAPI: &str = include_str!("../../openapi.json");

pub(super) async fn version() -> Json<Value> {
    Json(json!({"version": VERSION}))
}

pub(super) async fn openapi() -> Json<Value> {
    let mut document: Value = serde_json::from_str(OPENAPI).expect("the document is JSON");
    document["info"]["version"] = VERSION.into();
    Json(document)
}
