//! Compiles every `.proto` file of the project.

use std::{fs, io};

const ROOT: &str = "../../proto";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={ROOT}");
    let mut files = fs::read_dir(format!("{ROOT}/baton/v1"))?
        .map(|entry| Ok(entry?.path().to_string_lossy().into_owned()))
        .collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.ends_with(".proto"));
    files.sort();
    files.push(format!("{ROOT}/inference/grpc_service.proto"));
    let files: Vec<_> = files.iter().map(String::as_str).collect();
    tonic_prost_build::configure()
        .server_codec("Inference", "crate::inbound::Codec")
        .server_codec("GRPCInferenceService", "crate::inbound::Codec")
        .bytes(".baton.v1.Sealed")
        .bytes(".baton.v1.LinkRequest.images")
        .bytes(".baton.v1.NamedTensor")
        .bytes(".inference.ModelInferRequest.raw_input_contents")
        .bytes(".inference.ModelInferResponse.raw_output_contents")
        .compile_protos(&files, &[ROOT])
}
