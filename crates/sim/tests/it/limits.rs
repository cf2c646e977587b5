//! The limits of the configuration, the pool and the queue.

use baton_core::{
    CacheGroups, ConfigError, FinishReason, QUEUED_REQUESTS_MAX, Request, RequestId,
    SchedulerConfig,
};
use baton_engine::{AdmitError, EngineError};
use baton_sim::{Rig, Setup, expected};

use crate::{both_depths, request, run, setup, submit};

#[test]
fn impossible_limits_are_refused_by_name() {
    let check = |(seqs, tokens, len), kv_pages, want: &str| {
        let scheduler = SchedulerConfig::new(seqs, tokens, len);
        let error = Setup { scheduler, ..Setup::new(kv_pages) }.engine().err().unwrap();
        assert!(error.to_string().contains(want), "{error}");
    };
    check((0, 8, 8), 1, "--max-num-seqs must be at least 1");
    check((8, 0, 8), 1, "--max-num-batched-tokens must be at least 1");
    check((8, 8, 0), 1, "--max-model-len must be at least 1");
    check((8, 7, 8), 1, "--max-num-batched-tokens is 7, too few for 8 sequences");
    check((8, 8, 8), 0, "--kv-cache-tokens");
}

#[test]
fn the_smallest_budget_still_serves_every_request() {
    for setup in both_depths(setup(4, 4, 64)) {
        let mut rig = Rig::new(&setup);
        let ids = ['A', 'B', 'C', 'D', 'E'].map(|name| submit(&mut rig, request(name, 20, 40)));
        rig.drain();
        assert_eq!(ids.map(|id| rig.got(id).tokens.len()), [40; 5]);
    }
}

#[test]
fn a_request_beyond_the_pool_is_refused_at_once_and_the_next_completes() {
    let mut rig = Rig::new(&Setup::new(8));
    for too_long in [request('A', 200, 1), request('A', 100, 29)] {
        let Err(AdmitError::Invalid(error)) = rig.submit(too_long) else { panic!("accepted") };
        assert!(error.to_string().contains("context of 128"), "{error}");
    }
    let id = submit(&mut rig, Request { max_tokens: None, ..request('B', 10, 0) });
    rig.drain();
    assert_eq!((rig.got(id).tokens.len(), rig.got(id).finish), (118, Some(FinishReason::Length)));
}

#[test]
fn requests_that_outgrow_the_pool_together_all_finish() {
    for mut setup in both_depths(Setup::new(16)) {
        for prefix_caching in [true, false] {
            setup.scheduler.prefix_caching = prefix_caching;
            let mut rig = Rig::new(&setup);
            let ids: Vec<_> =
                ('A'..='H').map(|name| submit(&mut rig, request(name, 20, 100))).collect();
            assert!(rig.drain().len() < 8 * 100, "slower than one at a time");
            assert!(rig.engine().stats().preemptions > 0);
            assert!(ids.into_iter().all(|id| rig.got(id).tokens.len() == 100));
        }
    }
}

#[test]
fn reserved_kv_refuses_an_overcommitted_context() {
    let check = |kv_pages, max_model_len, want: Result<(), u32>| {
        let mut setup = setup(4, 64, kv_pages);
        setup.scheduler = SchedulerConfig { max_model_len, reserve_kv: true, ..setup.scheduler };
        let got = setup.engine().map(drop).map_err(|error| match error {
            ConfigError::Overcommitted { share, .. } => share,
            other => panic!("{other}"),
        });
        assert_eq!(got, want);
    };
    let share = |pages| CacheGroups::default().longest_context(pages, 4);
    assert_eq!([511, 512].map(share), [2032, 2048]);
    check(512, 2048, Ok(()));
    check(512, 2049, Err(2048));
    check(511, 2048, Err(2032));
    check(3, share(3), Err(0));
}

#[test]
fn reserved_kv_runs_every_slot_to_a_full_context_at_once() {
    let mut setup = setup(4, 256, 16);
    setup.scheduler = SchedulerConfig { max_model_len: 64, reserve_kv: true, ..setup.scheduler };
    for setup in both_depths(setup) {
        let mut rig = Rig::new(&setup);
        for (name, len) in [('A', 40), ('B', 40), ('C', 40), ('D', 60)] {
            submit(&mut rig, request(name, len, 64 - len as u32));
        }
        let plans = rig.drain();
        assert_eq!((plans[0].rows.len(), plans.len()), (4, 24));
    }
}

#[test]
fn a_full_queue_refuses_until_it_has_room() {
    let mut setup = setup(1, 64, 64);
    setup.scheduler.max_queued_tokens = 100;
    let mut rig = Rig::new(&setup);
    submit(&mut rig, request('A', 60, 1));
    let queued = submit(&mut rig, request('B', 40, 1));
    assert!(matches!(rig.submit(request('C', 1, 1)), Err(AdmitError::Overloaded(_))));
    rig.cancel(queued);
    submit(&mut rig, request('C', 40, 1));
    rig.drain();
    // Beyond the bound, but the queue is empty.
    run(&mut rig, request('D', 1023, 1));
}

#[test]
fn the_default_queue_holds_a_burst_and_is_bounded_for_any_prompts() {
    let config = SchedulerConfig::new(8, 64, 8192);
    let accepted = |tokens| {
        let request = request('A', tokens, 1);
        let backlogs = std::iter::successors(Some(Default::default()), |&backlog| {
            config.check_room(backlog, &request).ok().map(|()| backlog.with(tokens))
        });
        backlogs.last().unwrap().requests
    };
    assert_eq!([1000, 1, 1 << 22].map(accepted), [2097, QUEUED_REQUESTS_MAX, 1]);
}

#[test]
fn a_duplicate_id_is_refused_and_its_owner_is_untouched() {
    let mut engine = Setup::new(64).engine().unwrap();
    let (id, first) = (RequestId(7), request('A', 5, 3));
    engine.submit(id, first.clone()).unwrap();
    let mut tokens = Vec::new();
    while !engine.is_idle() {
        assert_eq!(engine.submit(id, request('B', 5, 3)), Err(AdmitError::DuplicateId(id)));
        tokens.extend(engine.step().unwrap().outputs.into_iter().flat_map(|output| output.tokens));
    }
    assert_eq!(tokens, expected(&first, 1024).tokens);
    assert_eq!(engine.submit(id, first), Ok(()));
}

#[test]
fn a_batch_with_a_bad_request_leaves_the_engine_idle() {
    let mut engine = Setup::new(64).engine().unwrap();
    let good = request('A', 5, 3);
    let refused = engine.complete(vec![good.clone(), request('B', 0, 3)]);
    assert!(matches!(refused, Err(EngineError::Admit(_))));
    assert_eq!(engine.steps().total(), 0);
    assert_eq!(engine.complete(vec![good.clone()]).unwrap(), [expected(&good, 1024)]);
}
