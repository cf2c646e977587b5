//! Prints the simulated hand-off figures of `docs/reference/performance.md`.

use baton_sim::sizing::{Layout, Load, meets_goal};

const WORKERS: usize = 8;
/// The rates that are tried are powers of this, from 1 to 300 requests a second.
const RATE_STEP: f64 = 1.05;
const RUNGS: i32 = 117;

/// The highest rate that any of `layouts` serves, and the first that does.
fn best(layouts: &[Layout], load: Load, gap_ms: f64) -> String {
    let (mut best, mut met) = (None, -1);
    for &layout in layouts {
        let meets = |rung| meets_goal(layout, load, RATE_STEP.powi(rung), gap_ms);
        if !meets(met + 1) {
            continue;
        }
        (best, met) = (Some(layout), met + 1);
        let mut missed = RUNGS;
        while missed - met > 1 {
            let middle = (met + missed) / 2;
            *(if meets(middle) { &mut met } else { &mut missed }) = middle;
        }
    }
    let rate = RATE_STEP.powi(met);
    match best {
        Some(Layout::Mixed { budget, .. }) => format!("{rate:.1} (budget {budget})"),
        Some(Layout::Pools { prefill, generation }) => {
            format!("{rate:.1} ({prefill} + {generation})")
        }
        None => "Under 1".into(),
    }
}

fn main() {
    let mixed =
        [512, 256, 128, 2048, 8192].map(|budget| Layout::Mixed { workers: WORKERS, budget });
    let pools = [5, 4, 6, 3, 2, 7, 1]
        .map(|prefill| Layout::Pools { prefill, generation: WORKERS - prefill });
    println!(
        "| Prompt | Output | Longest pause | Mixed | Prefill + generation |\n|---|---|---|---|---|"
    );
    for (prompt_tokens, output_tokens) in [(16000, 250), (8000, 250), (4000, 1000), (1000, 250)] {
        for gap_ms in [10.0, 20.0, 250.0] {
            let load = Load { prompt_tokens, output_tokens };
            let (mixed, pools) = (best(&mixed, load, gap_ms), best(&pools, load, gap_ms));
            println!("| {prompt_tokens} | {output_tokens} | {gap_ms} ms | {mixed} | {pools} |");
        }
    }
}
