//! Either worker killed or frozen, and the request cancelled, at each point of a hand-off.

use baton_proto::v1::{self, GenerateRequest, GenerateResponse};
use baton_tests::groups::{self, Direct};
use baton_tests::grpc::append;
use baton_tests::handoff::{
    Counts, PAGE, Pools, answer, content, fresh, seeded, until_handing_off,
};
use baton_tests::{Server, assert_contains, eventually};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::tap::{Mode, PAGES_PASSED, Point, Tap};
use super::{PAGE_BYTES, begin_via, tiny_pools};

/// Before the transfer, during it on either side of the first token, and after it.
const POINTS: [Option<Point>; 4] =
    [Some(Point::Call), Some(Point::FirstToken), Some(Point::Pages), None];
const PROMPT_TOKENS: u32 = 200;
const UNPINNED_BY_DEADLINE: &str = "does not read them";

struct Scene {
    pools: Pools,
    solo: Server,
    gateway: Server,
    tap: Tap,
    prefill: Server,
    generation: Vec<Server>,
}

/// A client that reads its stream in the background. Dropping it hangs up.
struct Client {
    request: GenerateRequest,
    reading: JoinSet<GenerateResponse>,
}

impl Scene {
    async fn start(generation_workers: usize, prefill_flags: &str) -> Self {
        let (pools, tap) = (tiny_pools("").await, Tap::start());
        let generation = join_all((0..generation_workers).map(|_| pools.worker("generation", "")));
        let (solo, gateway, prefill, generation) = tokio::join!(
            pools.solo(),
            pools.gateway(),
            tap.worker(&pools, prefill_flags),
            generation
        );
        let scene = Self { pools, solo, gateway, tap, prefill, generation };
        scene.settle().await;
        scene
    }

    /// Waits until hand-offs work, and no page is held anywhere.
    async fn settle(&self) {
        self.tap.set(Mode::Open);
        until_handing_off(&self.gateway, &Vec::from_iter(&self.generation)).await;
        self.prefill.wait_until_idle().await;
    }

    /// Sends a request, and returns at `point`.
    async fn reach(&self, point: Option<Point>) -> Client {
        // After the transfer, it needs to run for long enough to be struck.
        let request = seeded(fresh(PROMPT_TOKENS, if point.is_some() { 20 } else { 1000 }));
        self.tap.set(point.map_or(Mode::Open, Mode::Hold));
        let (mut inference, sent) = (self.gateway.grpc.inference(), request.clone());
        let (count, mut tokens) = watch::channel(0);
        let mut reading = JoinSet::new();
        reading.spawn(async move {
            let mut stream = inference.generate(sent).await.unwrap().into_inner();
            let mut answer = stream.message().await.unwrap().unwrap();
            loop {
                count.send_replace(answer.token_ids.len());
                match stream.message().await.unwrap() {
                    Some(next) => append(&mut answer, next),
                    None => return content(answer),
                }
            }
        });
        let due = point.map_or(2, |point| usize::from(point == Point::Pages));
        tokens.wait_for(|&tokens| tokens >= due).await.unwrap();
        if point.is_some() {
            self.tap.until_holding().await;
        }
        Client { request, reading }
    }

    async fn check(&self, Client { request, mut reading }: Client) {
        let got = reading.join_next().await.unwrap().unwrap();
        assert_eq!(got, answer(&self.solo, &request).await);
    }

    /// Of the generation worker that has the one request, or of any if that has ended.
    async fn index_of_taker(&self) -> usize {
        eventually("the request has a worker", async || {
            let listed = self.gateway.grpc.debug().list_requests(v1::ListRequestsRequest {}).await;
            let Some(request) = listed.unwrap().into_inner().requests.pop() else { return Some(0) };
            self.generation.iter().position(|worker| worker.name() == request.worker)
        })
        .await
    }
}

async fn check_prefill_worker(signal: &str) {
    let mut scene = Scene::start(1, "").await;
    for point in POINTS {
        let before = Counts::of(&scene.generation[0]).await;
        let client = scene.reach(point).await;
        let kept = if point == Some(Point::Pages) { PAGES_PASSED } else { 0 };
        eventually("the pages that pass have landed", async || {
            let landed = Counts::of(&scene.generation[0]).await.grpc_bytes - before.grpc_bytes;
            (landed >= u64::from(kept) * PAGE_BYTES).then_some(())
        })
        .await;
        scene.prefill.process.signal(signal);
        // At the later points, what is held back could complete the hand-off.
        if point == Some(Point::Call) {
            scene.tap.set(Mode::Open);
        }
        scene.check(client).await;
        let counts = before.gained(&scene.generation[0]).await;
        assert_eq!((counts.ok == 1, counts.fallback == 1), (point.is_none(), point.is_some()));
        assert!(counts.computed <= PROMPT_TOKENS + 1 - kept * PAGE, "{point:?}: {counts:?}");
        if signal == "STOP" {
            scene.prefill.process.signal("CONT");
        } else {
            scene.prefill.process.wait().await;
            scene.prefill = scene.tap.worker(&scene.pools, "").await;
        }
        scene.settle().await;
    }
}

#[tokio::test]
async fn a_killed_prefill_worker_changes_no_token() {
    check_prefill_worker("KILL").await;
}

#[tokio::test]
async fn a_frozen_prefill_worker_changes_no_token() {
    check_prefill_worker("STOP").await;
}

#[tokio::test]
async fn a_killed_generation_worker_changes_no_token() {
    let mut scene = Scene::start(2, "").await;
    for point in POINTS {
        let client = scene.reach(point).await;
        drop(scene.generation.remove(scene.index_of_taker().await));
        scene.tap.set(Mode::Open);
        scene.check(client).await;
        scene.generation.push(scene.pools.worker("generation", "").await);
        scene.settle().await;
    }
}

#[tokio::test]
async fn a_frozen_generation_worker_changes_no_token() {
    let scene = Scene::start(2, "").await;
    for point in POINTS {
        let client = scene.reach(point).await;
        let frozen = &scene.generation[scene.index_of_taker().await];
        frozen.process.signal("STOP");
        scene.tap.set(Mode::Open);
        scene.check(client).await;
        scene.prefill.wait_until_idle().await;
        frozen.process.signal("CONT");
        scene.settle().await;
    }
}

#[tokio::test]
async fn a_cancel_at_any_point_frees_both_pools() {
    let scene = Scene::start(1, "").await;
    for point in POINTS {
        let client = scene.reach(point).await;
        if point.is_some() {
            assert!(scene.generation[0].grpc.describe_worker().await.pool.unwrap().held_pages > 0);
        }
        let Client { request, reading } = client;
        drop(reading);
        scene.generation[0].wait_until_idle().await;
        scene.prefill.wait_until_idle().await;
        // Nothing that it left in either cache is wrong.
        scene.tap.set(Mode::Open);
        assert_eq!(answer(&scene.gateway, &request).await, answer(&scene.solo, &request).await);
    }
    assert!(!scene.prefill.process.log().contains(UNPINNED_BY_DEADLINE));
}

#[tokio::test]
async fn a_flipped_bit_in_the_prompt_the_token_or_a_page_ends_in_local_prefill() {
    let scene = Scene::start(1, "").await;
    for point in POINTS.into_iter().flatten() {
        scene.tap.set(Mode::Flip(point));
        let (before, request) = (Counts::of(&scene.generation[0]).await, fresh(PROMPT_TOKENS, 20));
        assert_eq!(answer(&scene.gateway, &request).await, answer(&scene.solo, &request).await);
        assert_eq!(before.gained(&scene.generation[0]).await.fallback, 1, "{point:?}");
        scene.prefill.wait_until_idle().await;
    }
    let log = scene.generation[0].process.log();
    assert_eq!(log.matches("does not match its checksum").count(), 3, "{log}");
}

#[tokio::test]
async fn a_worker_that_wakes_after_its_pages_were_reused_takes_none_of_them() {
    let scene = Scene::start(1, "--kv-cache-tokens 256").await;
    let (generation, request) = (&scene.generation[0], groups::request(999, PROMPT_TOKENS, 20));
    let before = Counts::of(generation).await;
    scene.tap.set(Mode::Hold(Point::Pages));
    let asleep = begin_via(generation, &scene.tap.address, &request).await;
    scene.tap.until_holding().await;
    generation.process.signal("STOP");

    scene.prefill.wait_until_idle().await;
    assert_contains(&scene.prefill.process.log(), UNPINNED_BY_DEADLINE);
    Direct::run(&scene.prefill, &groups::request(998, 250, 1)).await;
    scene.tap.set(Mode::Open);
    eventually("a late read is refused", async || (scene.tap.refused_reads() > 0).then_some(()))
        .await;
    generation.process.signal("CONT");

    assert_eq!(asleep.finish().await.0, Direct::run(&scene.prefill, &request).await);
    assert_eq!(before.gained(generation).await.fallback, 1);
}

#[tokio::test]
async fn pages_are_unpinned_as_soon_as_their_reader_dies() {
    let mut scene = Scene::start(1, "").await;
    scene.tap.set(Mode::Hold(Point::Pages));
    let request = groups::request(999, PROMPT_TOKENS, 20);
    let _running = begin_via(&scene.generation[0], &scene.tap.address, &request).await;
    assert_eq!(
        scene.prefill.wait_for_load(0, 0).await.pool.unwrap().held_pages,
        PROMPT_TOKENS / PAGE
    );
    scene.generation.clear();
    scene.prefill.wait_until_idle().await;
    assert!(!scene.prefill.process.log().contains(UNPINNED_BY_DEADLINE));
}
