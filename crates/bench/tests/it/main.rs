//! The load generator against a fake server on a paused clock, and its reports.

mod loops;
mod reports;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_bench::{
    Answer, Goal, Length, Level, Load, Plan, Schedule, Served, Target, Turn, Workload, measure,
};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);
const STEP: Duration = Duration::from_millis(10);

struct Sent {
    at: Instant,
    route: usize,
    tokens: Vec<u32>,
}

/// Serves `slots` requests at once, and takes a step for each token.
struct Fake {
    model: Served,
    slots: Semaphore,
    /// It ends every answer here.
    tokens_max: u32,
    /// It gives this many answers to a request, one after the other.
    answers: u32,
    refusal: Option<&'static str>,
    sent: Mutex<Vec<Sent>>,
}

impl Fake {
    fn new(slots: usize) -> Self {
        let (model, sent) = Default::default();
        Self {
            model,
            slots: Semaphore::new(slots),
            tokens_max: u32::MAX,
            answers: 1,
            refusal: None,
            sent,
        }
    }

    async fn run(self, plan: &Plan, load: Load) -> (Level, Vec<Sent>) {
        let fake = Arc::new(self);
        let level = measure(fake.clone(), plan, 0, load).await;
        (level, std::mem::take(&mut fake.sent.lock().unwrap()))
    }
}

impl Target for Fake {
    type Request = (Vec<u32>, u32);

    fn model(&self) -> &Served {
        &self.model
    }

    fn servers(&self) -> usize {
        1
    }

    fn prepare(&self, turn: Turn<'_>, _: Option<&str>) -> Self::Request {
        (turn.tokens(), turn.max_tokens)
    }

    async fn send(
        &self,
        route: usize,
        (tokens, wanted): Self::Request,
        answer: &mut Answer,
    ) -> Result<()> {
        answer.prompt_tokens = tokens.len() as u32;
        self.sent.lock().unwrap().push(Sent { at: Instant::now(), route, tokens });
        ensure!(self.refusal.is_none(), "{}", self.refusal.unwrap());
        let _slot = self.slots.acquire().await?;
        for index in 0..self.answers {
            for _ in 0..wanted.min(self.tokens_max) {
                sleep(STEP).await;
                answer.arrived(index, 1);
            }
        }
        Ok(())
    }
}

/// Ten measured seconds of requests that take a tenth of one.
fn plan() -> Plan {
    let (prompt_tokens, output_tokens) = (Length::exactly(8), Length::exactly(10));
    Plan {
        workload: Workload { prompt_tokens, output_tokens, ..Workload::default() },
        goal: Goal::default(),
        schedule: Schedule { warmup: SECOND, duration: 10 * SECOND, grace: SECOND, count: None },
        seed: 1,
    }
}
