//! Admission control under overload, on several devices and with several kinds of client.
//! Times are in seconds.

mod server;

use std::ops::Range;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use self::server::Behaviour::{self, Deadline, HangsUp, PressesStop, Waits};
use self::server::Device::{self, Cpu, Gpu, Hybrid};
use self::server::{Client, Outcome, serve};
use crate::{for_each_seed, seeds_asked_for};

const TIMEOUT: f64 = 15.0;
const FLOOD: Range<f64> = 0.0..90.0;
/// A server cannot know of a timeout before the first clients have hung up.
const SETTLED: f64 = 2.0 * TIMEOUT;

/// Mean lengths in tokens.
#[derive(Clone, Copy, Debug)]
enum Shape {
    /// A prompt, and an answer whose `max_tokens` is its length.
    Fixed(u32, u32),
    /// Both are from a quarter to seven quarters as long, and a stop token ends the answer.
    Varied(u32, u32),
}

use Shape::{Fixed, Varied};

struct Load {
    device: Device,
    shape: Shape,
    seed: u64,
    rng: StdRng,
    capacity: f64,
    clients: Vec<Client>,
}

impl Load {
    fn new(device: Device, shape: Shape, seed: u64) -> Self {
        let (Fixed(prompt, output) | Varied(prompt, output)) = shape;
        let (rng, capacity) = (StdRng::seed_from_u64(seed), device.capacity(prompt, output));
        Self { device, shape, seed, rng, capacity, clients: Vec::new() }
    }

    fn add(&mut self, arrives: f64, tenant: u64, behaviour: Behaviour) {
        let mut vary = |mean: u32| self.rng.random_range(mean / 4..=mean * 7 / 4);
        let (prompt_tokens, output_tokens, states_length) = match self.shape {
            Fixed(prompt, output) => (prompt, output, true),
            Varied(prompt, output) => (vary(prompt), vary(output), false),
        };
        let client =
            Client { arrives, tenant, prompt_tokens, output_tokens, states_length, behaviour };
        self.clients.push(client);
    }

    /// Requests that arrive within two seconds.
    fn burst(&mut self, at: f64, requests: usize, tenant: u64, behaviour: Behaviour) {
        (0..requests).for_each(|index| self.add(at + index as f64 / 1000.0, tenant, behaviour));
    }

    /// A Poisson process at `times` the capacity.
    fn flow(
        &mut self,
        during: Range<f64>,
        times: f64,
        tenant: u64,
        behaviour: impl Fn(&mut StdRng) -> Behaviour,
    ) {
        let mut time = during.start;
        while time < during.end {
            let behaviour = behaviour(&mut self.rng);
            self.add(time, tenant, behaviour);
            time -= (1.0 - self.rng.random::<f64>()).ln() / (times * self.capacity);
        }
    }

    fn run(&self) -> Results {
        let outcomes = serve(self.device, &self.clients, self.seed);
        let clients = self.clients.iter().copied().zip(outcomes).collect();
        Results { clients, capacity: self.capacity }
    }
}

struct Results {
    clients: Vec<(Client, Outcome)>,
    capacity: f64,
}

impl Results {
    fn of(&self, which: impl Fn(&Client) -> bool) -> impl Iterator<Item = Outcome> {
        self.clients.iter().filter(move |(client, _)| which(client)).map(|&(_, outcome)| outcome)
    }

    fn answered(&self, which: impl Fn(&Client) -> bool) -> impl Iterator<Item = f64> {
        self.of(which).filter_map(|outcome| match outcome {
            Outcome::Answered(time) => Some(time),
            Outcome::Refused | Outcome::Left => None,
        })
    }

    fn count(&self, outcome: Outcome, which: impl Fn(&Client) -> bool) -> usize {
        self.of(which).filter(|&other| other == outcome).count()
    }

    /// The answers to the requests of the whole flood, as a share of capacity.
    fn goodput(&self, which: impl Fn(&Client) -> bool) -> f64 {
        self.answered(which).count() as f64 / FLOOD.end / self.capacity
    }

    /// The same for the answers that end once the server has settled, and before the flood does.
    fn settled_goodput(&self) -> f64 {
        let answers = self.answered(|_| true).filter(|end| (SETTLED..FLOOD.end).contains(end));
        answers.count() as f64 / (FLOOD.end - SETTLED) / self.capacity
    }

    /// Of the requests that arrived since the server settled and got no answer, those refused at once.
    fn refused_share(&self, which: impl Fn(&Client) -> bool) -> f64 {
        let late = |client: &Client| client.arrives > SETTLED && which(client);
        let [refused, left] = [Outcome::Refused, Outcome::Left].map(|it| self.count(it, late));
        refused as f64 / (refused + left) as f64
    }
}

fn each_seed(run: impl FnMut(u64)) {
    for_each_seed(seeds_asked_for().unwrap_or(0..1), run);
}

/// Four times the capacity, from clients that hang up and from clients with a deadline.
fn check_flood(device: Device, shape: Shape, goodput_min: f64) {
    each_seed(|seed| {
        let mut load = Load::new(device, shape, seed);
        let figures = [HangsUp(TIMEOUT), Deadline(TIMEOUT)].map(|behaviour| {
            load.clients.clear();
            load.flow(FLOOD, 4.0, 0, |_| behaviour);
            let results = load.run();
            let (whole, settled) = (results.goodput(|_| true), results.settled_goodput());
            let refused = results.refused_share(|_| true);
            println!(
                "{device:?} {shape:?} {behaviour:?}: capacity {:.2}/s, goodput {whole:.2}, once \
                 settled {settled:.2}, refused {refused:.2}",
                load.capacity
            );
            (whole, settled, refused)
        });
        for (whole, settled, refused) in figures {
            assert!(whole.min(settled) > goodput_min && refused > 0.9, "{device:?} {shape:?}");
        }
    });
}

#[test]
fn a_flooded_cpu_keeps_its_goodput_and_refuses_the_rest() {
    for shape in [Fixed(32, 32), Fixed(64, 48), Varied(64, 48), Fixed(256, 1), Fixed(300, 16)] {
        check_flood(Cpu(1.0), shape, 0.8);
    }
    check_flood(Cpu(0.5), Varied(100, 100), 0.8);
}

/// Capacity is that of a full batch, so no schedule reaches it here.
#[test]
fn so_does_a_cpu_on_which_a_full_batch_makes_every_answer_late() {
    check_flood(Cpu(1.0), Fixed(64, 128), 0.7);
    check_flood(Cpu(3.0), Fixed(64, 32), 0.7);
    check_flood(Cpu(2.0), Varied(64, 48), 0.7);
}

#[test]
fn so_does_a_gpu_whether_slots_pages_or_prefill_bound_it() {
    check_flood(Gpu(27_000), Varied(200, 100), 0.8);
    // Capacity leaves out what preemptions cost, which is a tenth of it here.
    check_flood(Gpu(3000), Fixed(1000, 100), 0.75);
    check_flood(Gpu(27_000), Fixed(2000, 8), 0.8);
}

#[test]
fn so_does_a_gpu_whose_pages_go_to_recurrent_states() {
    check_flood(Hybrid(12_000), Fixed(1000, 100), 0.75);
    check_flood(Hybrid(12_000), Varied(200, 100), 0.75);
}

#[test]
fn so_does_a_server_whose_clients_have_different_timeouts() {
    each_seed(|seed| {
        let mut load = Load::new(Cpu(1.0), Fixed(64, 48), seed);
        load.flow(FLOOD, 4.0, 0, |rng| HangsUp(rng.random_range(10.0..20.0)));
        let results = load.run();
        let (goodput, refused) = (results.settled_goodput(), results.refused_share(|_| true));
        assert!(goodput > 0.8 && refused > 0.5, "{goodput}, {refused}");
    });
}

/// Every request of a client that waits, or allows enough time, must be answered.
#[track_caller]
fn check_patient(add_clients: impl Fn(&mut Load)) {
    each_seed(|seed| {
        let mut load = Load::new(Cpu(1.0), Varied(32, 16), seed);
        add_clients(&mut load);
        let is_patient = |client: &Client| match client.behaviour {
            Deadline(seconds) => seconds > TIMEOUT,
            other => other == Waits,
        };
        let results = load.run();
        assert_eq!(results.answered(is_patient).count(), results.of(is_patient).count());
    });
}

#[test]
fn a_patient_client_gets_all_of_a_burst() {
    check_patient(|load| load.burst(0.0, 2000, 0, Waits));
    check_patient(|load| load.burst(0.0, 2000, 0, Deadline(1.3 * 2000.0 / load.capacity)));
}

#[test]
fn it_does_so_beside_an_impatient_client_and_after_a_flood() {
    for impatient in [HangsUp(2.0), HangsUp(TIMEOUT), Deadline(2.0)] {
        check_patient(|load| {
            load.burst(0.0, 500, 0, Waits);
            load.flow(FLOOD, 2.0, 0, |_| impatient);
            load.flow(FLOOD, 0.5, 0, |_| Waits);
        });
    }
    for tenant in [0, 1] {
        check_patient(|load| {
            load.flow(0.0..40.0, 4.0, 0, |_| HangsUp(TIMEOUT));
            // Another tenant need not wait for the flood to end.
            load.burst(if tenant == 0 { 48.0 } else { 30.0 }, 500, tenant, Waits);
        });
    }
}

#[test]
fn people_who_press_stop_get_nobody_refused() {
    for share in [0.3, 0.9] {
        check_patient(|load| {
            let stops = |rng: &mut StdRng| PressesStop(rng.random_range(1..8));
            load.flow(FLOOD, 3.0, 0, |rng| if rng.random_bool(share) { stops(rng) } else { Waits });
        });
    }
    // One request with many answers, which all end at once.
    check_patient(|load| {
        (0..128).for_each(|_| load.add(0.0, 0, HangsUp(3.0)));
        load.flow(1.0..20.0, 3.0, 0, |_| Waits);
    });
}

#[test]
fn refusals_end_when_patient_clients_take_over_a_flood() {
    each_seed(|seed| {
        let mut load = Load::new(Cpu(1.0), Fixed(64, 48), seed);
        load.flow(0.0..40.0, 4.0, 0, |_| HangsUp(TIMEOUT));
        load.flow(40.0..120.0, 4.0, 0, |_| Waits);
        let results = load.run();
        assert_eq!(results.count(Outcome::Refused, |client| client.arrives > 80.0), 0);
    });
}

#[test]
fn a_load_within_capacity_loses_nothing() {
    each_seed(|seed| {
        for behaviour in [HangsUp(TIMEOUT), Deadline(TIMEOUT)] {
            let mut load = Load::new(Cpu(1.0), Varied(64, 32), seed);
            load.flow(FLOOD, 0.7, 0, |_| behaviour);
            assert_eq!(load.run().answered(|_| true).count(), load.clients.len());
        }
    });
}

#[test]
fn a_flood_leaves_room_for_another_tenant_and_two_floods_get_half_each() {
    each_seed(|seed| {
        for behaviour in [HangsUp(TIMEOUT), Deadline(TIMEOUT)] {
            let mut load = Load::new(Cpu(1.0), Fixed(64, 48), seed);
            load.flow(FLOOD, 4.0, 0, |_| behaviour);
            load.flow(FLOOD, 0.15, 1, |_| behaviour);
            let results = load.run();
            let is_modest = |client: &Client| client.tenant == 1 && client.arrives > TIMEOUT;
            assert_eq!(results.answered(is_modest).count(), results.of(is_modest).count());
            assert!(results.settled_goodput() > 0.8);

            load.flow(FLOOD, 2.0, 1, |_| behaviour);
            let results = load.run();
            let goodputs = [0, 1].map(|tenant| results.goodput(|it| it.tenant == tenant));
            assert!(goodputs.iter().all(|&goodput| goodput > 0.38), "{behaviour:?}: {goodputs:?}");
            assert!(results.refused_share(|_| true) > 0.8);
        }
    });
}
