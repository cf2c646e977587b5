//! Tokens a second on SmolLM2-135M, in the shapes that `llama-bench -p 512 -n 128` times.

use std::time::Instant;

use baton_conformance::{Fixture, Limits, greedy};
use baton_cpu::{CpuExecutor, CpuOptions, Isa};

/// The best of them is reported, since other processes only ever slow a run down.
const RUNS: usize = 3;
/// Name, sequences, prompt tokens, output tokens.
const WORKLOADS: [(&str, usize, usize, u32); 3] =
    [("prefill", 1, 512, 1), ("decode", 1, 1, 128), ("decode of 8", 8, 1, 64)];

fn main() {
    let fixture = Fixture::smollm2();
    let limits = Limits { overlap: false, ..Limits::new(8, 512, 1024) };
    // On x86-64 the portable path emulates each fused multiply-add.
    let emulated = |isa: &Isa| cfg!(target_arch = "x86_64") && isa.name() == "portable";
    for isa in Isa::available().filter(|isa| !emulated(isa)) {
        let options = CpuOptions { isa: Some(isa), ..CpuOptions::default() };
        let executor = CpuExecutor::new(&fixture.model, &limits.executor_config(), &options);
        let mut engine = limits.engine_over(executor.unwrap(), &fixture.model);
        println!("{}", engine.info().executor.device);
        for (name, sequences, prompt, output) in WORKLOADS {
            let mut request = greedy(&fixture.excerpt(0, prompt), output);
            request.sampling.logprobs = None;
            let times = (0..RUNS).map(|_| {
                let start = Instant::now();
                engine.complete(vec![request.clone(); sequences]).unwrap();
                start.elapsed().as_secs_f64()
            });
            let tokens = sequences * (prompt + output as usize - 1);
            println!("  {name:12} {:7.1} tokens/s", tokens as f64 / times.fold(f64::MAX, f64::min));
        }
    }
}
