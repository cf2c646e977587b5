use std::sync::Barrier;

use super::*;

/// Its steps do nothing but meet the other shards, and yield `token`.
struct Fake {
    link: ShardLink,
    info: ExecutorInfo,
    token: TokenId,
    has_room: bool,
}

impl Executor for Fake {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(&mut self, _: &StepPlan, _: BatchExecutionDescriptor) -> Result<(), DeviceError> {
        Ok(())
    }

    fn sample(&mut self, _: &[TokenMask]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        self.link.barrier()?;
        let tokens = vec![baton_core::SampledToken { id: self.token, logprobs: None }];
        Ok(StepOutput { rows: vec![baton_core::RowOutput { tokens, ..Default::default() }] })
    }

    fn offloaded_bytes(&self) -> usize {
        1 << self.link.shard.index
    }

    fn sleep(&mut self, _: SleepLevel) -> Result<(), DeviceError> {
        Ok(())
    }

    fn wake(&mut self, _: MemoryPart) -> Result<(), DeviceError> {
        if self.has_room { Ok(()) } else { Err(DeviceError("it is full".into())) }
    }
}

fn fake(link: ShardLink, numerics: &str) -> Fake {
    let info = ExecutorInfo {
        device: "fake".into(),
        numerics: numerics.into(),
        batch_invariant: true,
        runner: baton_core::Runner::Generate,
        kv_pages: 1,
        groups: Vec::new(),
        state_pages: 0,
        ridge_tokens: None,
        reports: Default::default(),
    };
    Fake { link, info, token: 7, has_room: true }
}

fn three_shards() -> ShardedExecutor<Fake> {
    ShardedExecutor::new(3, |link| Ok(fake(link, "alike"))).unwrap()
}

#[test]
fn shards_gather_in_their_order_round_after_round() {
    let rounds = three_shards().on_each(|Fake { link, .. }| {
        let gather = |round: usize| link.all_gather(10 * round + link.shard.index);
        (0..200).map(gather).collect::<Result<Vec<_>, _>>()
    });
    let want = Vec::from_iter((0..200).map(|x| [0, 1, 2].map(|i| Arc::new(10 * x + i)).to_vec()));
    assert_eq!(rounds.unwrap(), vec![want; 3]);
}

#[test]
fn a_shard_that_fails_or_panics_frees_the_others_and_is_named() {
    let mut shards = three_shards();
    let failed = shards.on_each(|Fake { link, .. }| match link.shard.index {
        1 => Err(DeviceError("it is on fire".into())),
        _ => link.barrier(),
    });
    assert_eq!(failed.unwrap_err().0, "shard 1: it is on fire");
    let panicked = shards.on_each(|Fake { link, .. }| {
        assert_ne!(link.shard.index, 2);
        link.barrier()
    });
    assert_eq!(panicked.unwrap_err().0, "shard 2: its thread panicked");
    // A group goes on after a failed epoch.
    shards.collect().unwrap();
}

#[test]
fn a_failure_is_reported_while_another_shard_is_stuck() {
    let (mut shards, stuck) = (three_shards(), Arc::new(Barrier::new(2)));
    let release = stuck.clone();
    let failed = shards.on_each(move |Fake { link, .. }| match link.shard.index {
        0 => Ok(stuck.wait().is_leader()),
        _ => Err(DeviceError("lost".into())),
    });
    assert!(failed.is_err());
    drop(shards);
    release.wait();
}

#[test]
fn the_weights_of_shards_that_woke_beside_a_refusal_are_counted() {
    let build = |link: ShardLink| Ok(Fake { has_room: link.shard.index != 1, ..fake(link, "") });
    let mut shards = ShardedExecutor::new(3, build).unwrap();
    for (part, want) in [(MemoryPart::Weights, 0b101), (MemoryPart::KvCache, 0)] {
        shards.sleep(SleepLevel::OffloadWeights).unwrap();
        assert_eq!(shards.wake(part).unwrap_err().0, "shard 1: it is full");
        assert_eq!(shards.woken_bytes(), want);
    }
}

#[test]
fn shards_that_differ_are_refused() {
    let mut shards = three_shards();
    let diverge = |shard: &mut Fake| {
        shard.token += u32::from(shard.link.shard.index == 2);
        Ok(())
    };
    shards.on_each(diverge).unwrap();
    assert_eq!(shards.collect().unwrap_err().0, "shards 0 and 2 chose different tokens");

    let mixed =
        ShardedExecutor::new(2, |link| Ok(fake(link.clone(), ["a", "b"][link.shard.index])));
    assert!(mixed.err().unwrap().0.contains("one is a and another b"));
}

#[test]
fn a_shard_that_cannot_be_built_ends_the_others() {
    let built = ShardedExecutor::new(3, |link| match link.shard.index {
        2 => Err(DeviceError("no memory".into())),
        _ => link.barrier().map(|()| fake(link, "alike")),
    });
    assert_eq!(built.err().unwrap().0, "shard 2: no memory");
}
