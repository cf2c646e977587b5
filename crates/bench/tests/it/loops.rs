use std::collections::BTreeSet;
use std::time::Duration;

use baton_bench::{Count, Goal, Length, Level, Load, Loads, Named, Rates};
use tokio::time::Instant;

use crate::{Fake, SECOND, STEP, Sent, plan};

fn named(name: &str) -> Named {
    Named::all().into_iter().find(|it| it.name == name).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_closed_loop_measures_what_the_server_does_after_the_warmup() {
    let (level, sent) = Fake::new(4).run(&plan(), Load::Clients(4)).await;
    assert_eq!((sent.len(), level.tally.completed, level.tally.failed()), (440, 400, 0));
    let Rates { requests, goodput, output_tokens, .. } = level.rates();
    assert_eq!((requests, goodput, output_tokens), (40.0, 40.0, 400.0));
    assert_eq!(level.cells().join(" "), "4 400 0 40.0 40.0 400 0% 10.0 10.0 10.0 10.0 10.0 100");
}

#[tokio::test(start_paused = true)]
async fn a_count_ends_a_level_early() {
    let mut plan = plan();
    plan.schedule.count = Some(Count::Requests(20));
    let (level, _) = Fake::new(4).run(&plan, Load::Clients(4)).await;
    assert_eq!((level.tally.completed, level.seconds), (20, 0.5));
    assert_eq!(Fake::new(4).run(&plan, Load::Rate(20.0)).await.0.tally.completed, 20);
}

#[tokio::test(start_paused = true)]
async fn each_limit_of_a_goal_counts() {
    for (ttft, tpot, latency, good) in
        [(10, 10, 100, 100), (9, 10, 100, 0), (10, 9, 100, 0), (10, 10, 99, 0)]
    {
        let mut plan = plan();
        let [ttft_millis, tpot_millis, latency_millis] = [ttft, tpot, latency].map(Some);
        plan.goal = Goal { ttft_millis, tpot_millis, latency_millis };
        let tally = Fake::new(1).run(&plan, Load::Clients(1)).await.0.tally;
        assert_eq!((tally.completed, tally.good), (100, good));
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_loop_is_a_poisson_process_that_a_slow_server_does_not_hold_back() {
    let run = async |slots| {
        let begun = Instant::now();
        let (level, sent) = Fake::new(slots).run(&plan(), Load::Rate(100.0)).await;
        assert!(begun.elapsed() < 13 * SECOND);
        (
            level.tally,
            sent.into_iter().map(|sent| (sent.at - begun, sent.tokens)).collect::<Vec<_>>(),
        )
    };
    let ((fast, sent), (slow, sent_to_slow)) = (run(1000).await, run(5).await);
    assert_eq!(sent, sent_to_slow);
    assert!((900..1100).contains(&fast.completed), "{}", fast.completed);
    // Of exponential gaps, 1/e² are over twice the mean.
    let long_gaps = sent.windows(2).filter(|pair| pair[1].0 - pair[0].0 > 2 * STEP).count();
    assert!((0.10..0.17).contains(&(long_gaps as f64 / sent.len() as f64)), "{long_gaps}");

    assert_eq!(slow.completed + slow.errors["unfinished after --grace"], fast.completed);
    assert!(slow.ttft.percentile(99.0) > Some(5000.0) && fast.ttft.percentile(99.0) < Some(12.0));
}

#[tokio::test(start_paused = true)]
async fn each_turn_extends_its_history_after_the_think_time_and_goes_to_the_next_server() {
    let mut plan = plan();
    let workload = &mut plan.workload;
    (workload.turns, workload.turn_tokens, workload.think_millis) = (3, Length::exactly(5), 400);
    (workload.prefix_tokens, workload.prefixes) = (16, 2);
    let (_, sent) = Fake::new(1).run(&plan, Load::Clients(1)).await;
    let conversations: Vec<&[Sent]> = sent.chunks_exact(3).collect();
    for turns in &conversations {
        assert_eq!(turns.iter().map(|turn| turn.tokens.len()).collect::<Vec<_>>(), [24, 39, 54]);
        for pair in turns.windows(2) {
            assert!(pair[1].tokens.starts_with(&pair[0].tokens));
            assert_eq!((pair[1].at - pair[0].at, pair[1].route - pair[0].route), (SECOND / 2, 1));
        }
    }
    assert_eq!(plan.workload.context(), 54 + 10);
    let starts = |sent: &[Sent], len| {
        sent.iter().map(|sent| sent.tokens[..len].to_vec()).collect::<BTreeSet<_>>()
    };
    assert_eq!((starts(&sent, 16).len(), starts(&sent, 24).len()), (2, conversations.len()));

    plan.seed = 2;
    let (_, other) = Fake::new(1).run(&plan, Load::Clients(1)).await;
    assert_eq!(starts(&other, 16), starts(&sent, 16));
    assert!(starts(&other, 24).is_disjoint(&starts(&sent, 24)));
}

#[tokio::test(start_paused = true)]
async fn the_mixed_workload_has_its_median_and_a_long_tail() {
    let mut plan = plan();
    plan.workload = named("mixed").warm_up(Load::Clients(8)).0;
    plan.schedule.count = Some(Count::Requests(500));
    let (_, sent) = Fake::new(8).run(&plan, Load::Clients(8)).await;
    let mut lengths: Vec<_> = sent.iter().map(|sent| sent.tokens.len()).collect();
    lengths.sort_unstable();
    let [median, tail] = [50, 95].map(|percent| lengths[lengths.len() * percent / 100]);
    // The 95th percentile is exp(1.645 * 0.8) = 3.7 times the median.
    assert!((540..660).contains(&median) && (1900..2600).contains(&tail), "{median} {tail}");
    assert!(lengths[lengths.len() - 1] <= 4800);
}

#[tokio::test(start_paused = true)]
async fn refusals_and_short_answers_are_failures() {
    let refusing = Fake { refusal: Some("full"), ..Fake::new(1) };
    let tally = refusing.run(&plan(), Load::Clients(1)).await.0.tally;
    assert_eq!((tally.completed, tally.errors["full"]), (0, 100));

    let (mut plan, curt) = (plan(), || Fake { tokens_max: 5, ..Fake::new(1) });
    let tally = curt().run(&plan, Load::Clients(1)).await.0.tally;
    assert!(
        tally.completed == 0 && tally.errors.keys().any(|cause| cause.contains("--no-ignore-eos"))
    );
    plan.workload.ignore_eos = false;
    assert_eq!(curt().run(&plan, Load::Clients(1)).await.0.tally.completed, 200);
}

#[tokio::test(start_paused = true)]
async fn a_count_of_conversations_is_the_same_work_for_an_overloaded_server() {
    let mut plan = plan();
    (plan.workload.turns, plan.workload.think_millis, plan.goal.ttft_millis) = (3, 50, Some(100));
    (plan.schedule.warmup, plan.schedule.count) = (Duration::ZERO, Some(Count::Conversations(20)));
    let run = async |slots, load| {
        let (level, sent) = Fake::new(slots).run(&plan, load).await;
        assert_eq!((level.tally.completed, level.tally.output_tokens), (60, 600));
        (level, sent.into_iter().map(|sent| sent.tokens).collect::<BTreeSet<_>>())
    };
    let (fast, prompts) = run(100, Load::Rate(30.0)).await;
    let (slow, slow_prompts) = run(1, Load::Rate(30.0)).await;
    assert_eq!((prompts.len(), &prompts), (60, &slow_prompts));
    assert!(fast.tally.good == 60 && slow.tally.good < 10, "{}", slow.tally.good);
    assert!(fast.seconds < 4.0 && (6.0..7.0).contains(&slow.seconds), "{}", slow.seconds);
    // Five rounds, each of three answers and two pauses.
    assert_eq!(run(4, Load::Clients(4)).await.0.seconds, 2.0);
}

#[test]
fn a_working_set_sets_the_number_of_clients() {
    let Named { mut workload, loads, .. } = named("tiers");
    assert_eq!(workload.context(), 10_048);
    assert_eq!(loads.levels(&workload).unwrap(), [Load::Clients(40)]);
    workload.prefix_tokens = 5000;
    for (tokens, clients) in [(1, 1), (20_096, 2), (20_097, 3)] {
        assert_eq!(Loads::WorkingSet(tokens).levels(&workload).unwrap(), [Load::Clients(clients)]);
    }
    let error = Loads::WorkingSet(1 << 30).levels(&workload).unwrap_err();
    assert!(error.to_string().contains("the limit is 20000"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn every_answer_is_timed_and_a_server_that_skips_work_fails() {
    let mut plan = plan();
    plan.workload.n = Some(4);
    let run =
        async |answers, plan| Fake { answers, ..Fake::new(1) }.run(&plan, Load::Clients(1)).await.0;
    let level = run(4, plan.clone()).await;
    assert_eq!(level.cells().join(" "), "1 25 0 2.50 2.50 100 0% 310 310 10.0 10.0 10.0 400");

    let causes = |level: Level| Vec::from_iter(level.tally.errors.into_keys());
    plan.workload.ignore_eos = false;
    assert_eq!(
        causes(run(1, plan.clone()).await),
        ["the server gave 1 of the 4 answers asked for"]
    );
    plan.workload.logprobs = Some(1);
    assert_eq!(causes(run(4, plan).await), ["the server gave no log-probabilities"]);
}
