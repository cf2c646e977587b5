//! The scheduler, the pool and the step loop, over the fake executor.

mod adapters;
mod cache;
mod cluster;
mod fairness;
mod handoff;
mod limits;
mod lockstep;
mod order;
mod overload;
mod sharing;
mod simulation;
mod speculation;
mod states;
mod step_loop;
mod steps;
mod tiers;
mod windows;

use std::collections::HashMap;
use std::ops::Range;
use std::{env, panic};

use baton_core::{Request, RequestId, RowInput, SchedulerConfig, SlotId, StepPlan, TokenId};
use baton_sim::{Rig, Setup};

/// `SIMULATION_SEEDS=FIRST..END`, if it is set.
fn seeds_asked_for() -> Option<Range<u64>> {
    let seeds = env::var("SIMULATION_SEEDS").ok()?;
    let (first, end) = seeds.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

/// Names the seed for which `run` panics.
fn for_each_seed(seeds: Range<u64>, mut run: impl FnMut(u64)) {
    for seed in seeds {
        let passed = panic::catch_unwind(panic::AssertUnwindSafe(|| run(seed))).is_ok();
        assert!(passed, "seed {seed} failed; replay it with SIMULATION_SEEDS={seed}..{}", seed + 1);
    }
}

/// A request whose prompt is its own name, `len` times over.
fn request(name: char, len: usize, max_tokens: u32) -> Request {
    Request { max_tokens: Some(max_tokens), ..Request::new(vec![name.into(); len]) }
}

/// A prompt of runs of letters, for one token.
fn prompt(runs: &[(char, usize)]) -> Request {
    let tokens = runs.iter().flat_map(|&(name, len)| vec![name as TokenId; len]);
    Request { max_tokens: Some(1), ..Request::new(tokens.collect()) }
}

fn setup(max_num_seqs: u32, max_num_batched_tokens: u32, kv_pages: u32) -> Setup {
    let scheduler = SchedulerConfig::new(max_num_seqs, max_num_batched_tokens, 8192);
    Setup { scheduler, ..Setup::new(kv_pages) }
}

/// `setup` with one step in flight, then with two.
fn both_depths(setup: Setup) -> [Setup; 2] {
    [false, true].map(|overlap| Setup { overlap, ..setup.clone() })
}

fn submit(rig: &mut Rig, request: Request) -> RequestId {
    rig.submit(request).expect("the request is accepted")
}

/// Runs a request on an idle rig, and returns its cached tokens.
fn run(rig: &mut Rig, request: Request) -> u32 {
    let id = submit(rig, request);
    rig.drain();
    rig.got(id).cached_tokens
}

/// Writes plans as `X Y A4`: a decode by its request's name, and a chunk with its length too.
#[derive(Default)]
struct Names(HashMap<SlotId, char>);

impl Names {
    fn show(&mut self, plan: &StepPlan) -> String {
        let rows = plan.rows.iter().map(|row| match &row.input {
            RowInput::Chunk { tokens, .. } => {
                if row.tables.first().is_some_and(|table| table.first == 0) {
                    self.0.insert(row.slot, char::from_u32(tokens[0]).unwrap());
                }
                format!("{}{}", self.0[&row.slot], tokens.len())
            }
            RowInput::Pending { .. } => self.0[&row.slot].to_string(),
            RowInput::Tree { tree, .. } => format!("{}+{}", self.0[&row.slot], tree.len() - 1),
        });
        rows.collect::<Vec<_>>().join(" ")
    }
}
