//! Times kernels and whole steps beside their floors.

use std::{env, error::Error, path::Path};

use baton_cuda::{CudaOptions, Fp8, bench};

const USAGE: &str = "usage: gpu-bench gemm [--fp8-blocks] | packed | attention [LAYERS] | latent [LAYERS] \
    | encoder [FOLDER] | images FOLDER | steps FOLDER [--fp8 | --no-compact-weights | --shards N | --adapters N]";

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let steps = |folder: &str, options, shards, adapters| {
        bench::steps(Path::new(folder), &options, shards, adapters)
    };
    let plain = CudaOptions::default();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["gemm"] => Ok(bench::gemm(false)?),
        ["gemm", "--fp8-blocks"] => Ok(bench::gemm(true)?),
        ["packed"] => Ok(bench::packed()?),
        ["attention"] => Ok(bench::attention("")?),
        ["attention", layers] => Ok(bench::attention(layers)?),
        ["latent"] => Ok(bench::latent("")?),
        ["latent", layers] => Ok(bench::latent(layers)?),
        ["encoder"] => Ok(bench::encoder_kernels()?),
        ["encoder", folder] => bench::encoder(Path::new(folder)),
        ["images", folder] => bench::images(Path::new(folder)),
        ["steps", folder] => steps(folder, plain, 1, 0),
        ["steps", folder, "--shards", count] => steps(folder, plain, count.parse()?, 0),
        ["steps", folder, "--adapters", count] => steps(folder, plain, 1, count.parse()?),
        ["steps", folder, "--fp8"] => {
            steps(folder, CudaOptions { fp8: Fp8 { weights: true, kv: true }, ..plain }, 1, 0)
        }
        ["steps", folder, "--no-compact-weights"] => {
            steps(folder, CudaOptions { compact_size_min: None, ..plain }, 1, 0)
        }
        _ => Err(USAGE.into()),
    }
}
