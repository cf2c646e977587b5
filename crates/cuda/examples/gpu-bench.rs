//! Times kernels and whole steps beside their floors.

use std::{env, error::Error, path::Path};

use baton_cuda::{CudaOptions, bench};

const USAGE: &str = "usage: gpu-bench products | attention | steps MODEL_FOLDER [--deterministic]";

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["products"] => Ok(bench::products()?),
        ["attention"] => Ok(bench::attention()?),
        ["steps", folder, ref flags @ ..] if matches!(flags, [] | ["--deterministic"]) => {
            let options = CudaOptions {
                deterministic: !flags.is_empty(),
                dependent_launch: env::var("K_NOPDL").is_err(),
                ..CudaOptions::default()
            };
            bench::steps(Path::new(folder), &options)
        }
        _ => Err(USAGE.into()),
    }
}
