//! Compiles the stored format.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure().compile_protos(&["proto/stored.proto"], &["proto"])
}
