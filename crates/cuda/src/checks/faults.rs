//! Real faults. One ruins the CUDA context of the whole process, so each check needs a process of
//! its own, which `run.sh` gives it.

use std::{
    sync::mpsc::{self, Receiver},
    time::{Duration, Instant},
};

use baton_conformance::{Fixture, Limits, greedy};
use baton_engine::{Event, STALL_LIMIT_DEFAULT, StepLoop, Unavailable};

use super::rig;
use crate::{
    CudaExecutor, CudaOptions,
    rig::Rig,
    runtime::{Kernel, Launch, Source, kernels::File},
};

/// From the fault until the executor has been dropped.
const PATIENCE: Duration = Duration::from_secs(30);
const CONTEXT: u32 = 8192;

struct Victim {
    step_loop: StepLoop,
    events: Receiver<Event>,
    /// Its stream is not the executor's, and nothing waits for it.
    rig: Rig,
    trap: Kernel,
}

impl Victim {
    fn new() -> Self {
        let rig = rig(false);
        let text =
            "#include \"common/common.cuh\"\nKERNEL void fault(int on) {\nif (on) __trap(); }";
        let source = Source::new(File { name: "fault.cu", text });
        let trap = rig.loader.ordered(source);
        rig.loader.load_all().unwrap();
        let (model, limits) = (Fixture::tiny("llama").model, Limits::new(2, 64, CONTEXT));
        let (config, options) = (limits.executor_config(), CudaOptions::default());
        let executor = CudaExecutor::new(&model, &config, &options).unwrap();
        let (sender, events) = mpsc::channel();
        let listener = move |event| drop(sender.send(event));
        let engine = limits.engine_over(executor, &model);
        let step_loop = StepLoop::spawn(engine, STALL_LIMIT_DEFAULT, listener).unwrap();
        Self { step_loop, events, rig, trap }
    }

    fn check_fault_ends_the_loop(self) {
        self.rig.stream.gpu().bind().unwrap();
        let began = Instant::now();
        self.trap.launch(&self.rig.stream, Launch::new(1, 1), &1u32).unwrap();
        let reason = loop {
            let event = self.events.recv_timeout(PATIENCE).expect("the fault went unnoticed");
            if let Event::Ended(reason) = event {
                break reason;
            }
        };
        let noticed = began.elapsed();
        self.step_loop.join();
        println!("noticed in {noticed:?} and cleaned up in {:?}: {reason}", began.elapsed());
        assert!(matches!(&reason, Unavailable::Failed(why) if why.contains("CUDA_ERROR")));
        assert!(began.elapsed() < PATIENCE);
    }
}

#[test]
fn a_fault_among_steps_ends_the_loop() {
    let victim = Victim::new();
    victim.step_loop.submit(greedy(&[5, 6, 7], CONTEXT - 16)).unwrap();
    for _ in 0..10 {
        assert!(matches!(victim.events.recv().unwrap(), Event::Step { .. }));
    }
    victim.check_fault_ends_the_loop();
}

#[test]
fn an_idle_loop_notices_a_fault() {
    let victim = Victim::new();
    assert!(victim.events.recv_timeout(Duration::from_secs(3)).is_err(), "the device is sound");
    victim.check_fault_ends_the_loop();
}
