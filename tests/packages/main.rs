//! The wheel and the images, used as their users would. `cargo xtask` builds them and runs this.

mod chart;
mod images;
mod podman;
mod wheel;

use std::path::PathBuf;

use clap::Parser;

const QUESTION: &str = "What is the capital of France?";

#[derive(Parser)]
enum Package {
    Wheel {
        file: PathBuf,
    },
    Images {
        /// It has the tags `cpu` and `cuda`
        repository: String,
        /// The program with the unit tests of `baton-cuda`
        cuda_tests: PathBuf,
    },
}

#[tokio::main]
async fn main() {
    match Package::parse() {
        Package::Wheel { file } => wheel::check(&file).await,
        Package::Images { repository, cuda_tests } => images::check(&repository, &cuda_tests).await,
    }
}
