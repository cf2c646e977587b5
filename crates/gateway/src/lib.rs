//! The request pipeline: prepare, route, stream.
