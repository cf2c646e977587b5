//! Times kernels and whole steps beside their floors.

use std::{env, error::Error, path::Path};

use baton_cuda::{CudaOptions, bench};

const USAGE: &str = "usage: gpu-bench products | attention | steps FOLDER [--no-deterministic]";

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let steps = |folder: &str, deterministic| {
        bench::steps(Path::new(folder), &CudaOptions { deterministic, ..CudaOptions::default() })
    };
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["products"] => Ok(bench::products()?),
        ["attention"] => Ok(bench::attention()?),
        ["steps", folder] => steps(folder, true),
        ["steps", folder, "--no-deterministic"] => steps(folder, false),
        _ => Err(USAGE.into()),
    }
}
