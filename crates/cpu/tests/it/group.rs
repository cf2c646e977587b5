//! Ranks on threads of one process, which share the experts.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

use baton_conformance::{Backend, Fixture, Limits, Sequence, plan, run};
use baton_core::{BatchExecutionDescriptor, Placement, RowOutput, StepPlan};
use baton_cpu::{CpuExecutor, CpuOptions};
use baton_engine::{Abort, DeviceError, Exchange, Executor, JoinContext, ProgressCounter};
use baton_model::{Model, Moe, Op};

use crate::Cpu;

const STEPS: usize = 6;

/// A channel to and from every rank. Dropping it fails the other ranks' calls.
struct Channels {
    to: Vec<mpsc::Sender<Vec<u8>>>,
    from: Mutex<Vec<mpsc::Receiver<Vec<u8>>>>,
}

impl Exchange for Channels {
    fn all_to_all(&self, outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, DeviceError> {
        let gone = || DeviceError("a rank is gone".into());
        for (to, message) in self.to.iter().zip(outgoing) {
            to.send(message).map_err(|_| gone())?;
        }
        self.from.lock().unwrap().iter().map(|from| from.recv().map_err(|_| gone())).collect()
    }
}

/// One for each rank.
pub fn join_contexts(size: u32) -> Vec<JoinContext> {
    let mut senders = vec![Vec::new(); size as usize];
    let mut inbox = |_| {
        let open = |senders: &mut Vec<_>| {
            let (sender, receiver) = mpsc::channel();
            senders.push(sender);
            receiver
        };
        Mutex::new(senders.iter_mut().map(open).collect())
    };
    let inboxes: Vec<_> = (0..size).map(&mut inbox).collect();
    let context = |(to, from)| JoinContext {
        epoch: 1,
        ticket: Vec::new(),
        deadline: Instant::now(),
        abort: Abort::default(),
        progress: ProgressCounter::default(),
        exchange: Arc::new(Channels { to, from }),
    };
    senders.into_iter().zip(inboxes).map(context).collect()
}

pub fn executor(model: &Model, placement: Placement) -> CpuExecutor {
    let options = CpuOptions { threads: NonZeroUsize::new(1), placement, ..CpuOptions::default() };
    Cpu(options).build(model, &Limits::new(16, 256, 256).executor_config())
}

pub fn sharing(rank: u32, size: u32) -> Placement {
    Placement { rank, size, expert_parallel: true }
}

/// Rank 0 decodes one row throughout. Rank 1 idles, prefills 200 tokens, and idles again while
/// rank 2 decodes nine rows. Rank 3 never has work, and the ranks after it repeat these.
fn plans(fixture: &Fixture, rank: u32) -> Vec<StepPlan> {
    let (count, prompt_len, steps) = match rank % 4 {
        0 => (1, 5, 0..STEPS),
        1 => (1, 200, 2..4),
        2 => (9, 7, 1..STEPS),
        _ => (0, 0, 0..0),
    };
    let sequence = |slot: u32| {
        let prompt = fixture.excerpt((rank + slot) as usize, prompt_len);
        Sequence::new(slot, 16 * slot..16 * (slot + 1), prompt)
    };
    let mut sequences: Vec<_> = (0..count).map(sequence).collect();
    (0..STEPS).map(|x| plan(if steps.contains(&x) { &mut sequences } else { &mut [] })).collect()
}

fn run_all(executor: &mut CpuExecutor, plans: &[StepPlan]) -> Vec<RowOutput> {
    plans.iter().flat_map(|plan| run(executor, plan, None, &[])).collect()
}

fn alone(fixture: &Fixture, rank: u32) -> Vec<RowOutput> {
    let mut plans = plans(fixture, rank);
    plans.retain(|plan| !plan.rows.is_empty());
    run_all(&mut executor(&fixture.model, Placement::default()), &plans)
}

/// Forms the group, and expects from each rank what a worker in no group gives.
fn check_epoch(fixture: &Fixture, ranks: Vec<CpuExecutor>) {
    let contexts = join_contexts(ranks.len() as u32);
    thread::scope(|scope| {
        for (mut executor, context) in ranks.into_iter().zip(contexts) {
            scope.spawn(move || {
                let placement = executor.placement();
                let mut collective = executor.join(&context).unwrap();
                let mut table = [1];
                collective.sum(&mut table).unwrap();
                assert_eq!(table, [u64::from(placement.size)]);
                let got = run_all(&mut executor, &plans(fixture, placement.rank));
                assert!(got == alone(fixture, placement.rank), "{}: {placement:?}", fixture.name);
                assert!(got.is_empty() || context.progress.count() > 0);
            });
        }
    });
}

#[test]
fn any_number_of_ranks_gives_the_bits_of_one_worker_under_uneven_load() {
    let names = ["qwen3-moe", "mixtral", "granite-moe", "gemma4-moe", "gpt-oss-mxfp4"];
    let names = names.into_iter().chain(["glm-4-moe", "minimax-m2"]);
    for fixture in names.map(Fixture::tiny).chain(Fixture::all_latent()) {
        // Six are more than Mixtral has experts.
        for size in [2, 3, 4, 6] {
            let ranks = (0..size).map(|rank| executor(&fixture.model, sharing(rank, size)));
            check_epoch(&fixture, ranks.collect());
        }
    }
}

#[test]
fn ranks_that_hold_every_expert_or_a_dense_model_run_padding_steps() {
    for fixture in ["mixtral", "llama"].map(Fixture::tiny) {
        let placement = |rank| Placement { rank, size: 4, expert_parallel: false };
        check_epoch(&fixture, (0..4).map(|x| executor(&fixture.model, placement(x))).collect());
    }
}

#[test]
fn a_rank_does_not_use_the_weights_of_the_others() {
    let fixture = Fixture::tiny("granite-moe");
    let rank = |rank| {
        let mut model = fixture.model.clone();
        for block in &mut model.decoder.blocks {
            let Op::Moe(Moe { experts, .. }) = &mut block.branch.op else { continue };
            let share = sharing(rank, 3).experts(experts.len());
            let own = experts[share.start].clone();
            for foreign in (0..experts.len()).filter(|expert| !share.contains(expert)) {
                experts[foreign] = own.clone();
            }
        }
        executor(&model, sharing(rank, 3))
    };
    check_epoch(&fixture, (0..3).map(rank).collect());
}

#[test]
fn a_step_fails_without_its_group_and_the_rank_serves_once_that_is_whole_again() {
    let fixture = Fixture::tiny("mixtral");
    let mut ranks = [0, 1].map(|rank| executor(&fixture.model, sharing(rank, 2)));
    let executor = &mut ranks[0];
    let plans = plans(&fixture, 0);
    let fail = |executor: &mut CpuExecutor| {
        for plan in &plans[..2] {
            executor.forward(plan, BatchExecutionDescriptor::eager(plan.shape())).unwrap();
            executor.sample(&[]).unwrap();
        }
        let error = executor.collect().unwrap_err();
        executor.leave().unwrap();
        error.0
    };
    let without_its_peer = join_contexts(2).remove(0);
    executor.join(&without_its_peer).unwrap();
    assert!(fail(executor).contains("gone"));
    assert!(fail(executor).contains("no group"));
    check_epoch(&fixture, ranks.into());
}
