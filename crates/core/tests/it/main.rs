//! Validation, page names, dispatch and agreement. The scheduler is tested in `baton-sim`.

mod agreement;
mod dispatch;
mod layout;
mod names;
mod pooling;
mod validate;
