//! Validation, page names and dispatch. The scheduler is tested through an engine, in `baton-sim`.

mod dispatch;
mod hash;
mod validate;
