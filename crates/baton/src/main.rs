//! A language-model inference server.

fn main() {}
