//! `GET /version` and `GET /openapi.json`.

use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::access::RootPath;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// `tests/it/openapi.py` holds it to what a server does.
const OPENAPI: &str = include_str!("../../openapi.json");

pub(super) async fn version() -> Json<Value> {
    Json(json!({"version": VERSION}))
}

pub(super) async fn openapi(root_path: Option<Extension<RootPath>>) -> Json<Value> {
    let mut document: Value = serde_json::from_str(OPENAPI).expect("the document is JSON");
    document["info"]["version"] = VERSION.into();
    if let Some(root_path) = root_path.filter(|path| !path.as_str().is_empty()) {
        document["servers"] = json!([{"url": root_path.as_str()}]);
    }
    Json(document)
}
