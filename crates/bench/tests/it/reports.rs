use baton_bench::{Level, Load, Report, Run};

use crate::{Fake, plan};

async fn run(seed: u64, server: Fake, clients: u32) -> Run {
    let plan = plan();
    let (level, _) = server.run(&plan, Load::Clients(clients)).await;
    Run {
        label: "label".into(),
        model: "model".into(),
        api: "api".into(),
        seeds: vec![seed],
        workload: plan.workload,
        goal: plan.goal,
        levels: vec![Level { started: 1000.0, ..level }],
    }
}

/// By way of JSON.
fn merge(runs: [&Run; 2]) -> Result<Report, String> {
    let [first, second] = runs.map(|run| {
        let report = Report::new(vec![run.clone()]);
        let read = Report::from_json(report.to_json().as_bytes()).unwrap();
        assert_eq!(read, report);
        read
    });
    first.merge(second).map_err(|error| format!("{error:#}"))
}

#[tokio::test(start_paused = true)]
async fn machines_add_up_and_percentiles_are_of_all_requests() {
    let (quick, queued) = (run(1, Fake::new(3), 3).await, run(2, Fake::new(1), 5).await);
    let merged = merge([&quick, &queued]).unwrap();
    let [Level { load, tally, .. }] = &merged.runs[0].levels[..] else { panic!() };
    assert_eq!((merged.runs.len(), *load, tally.completed), (1, Load::Clients(8), 400));
    let latencies = [75.0, 76.0].map(|percent| tally.latency.percentile(percent).unwrap().round());
    assert_eq!(latencies, [100.0, 500.0]);
    assert_eq!(merged.runs[0].levels[0].rates().requests, 40.0);

    let other = Run { label: "other".into(), ..quick.clone() };
    assert_eq!(merge([&quick, &other]).unwrap().runs, [quick, other]);
}

#[tokio::test(start_paused = true)]
async fn what_does_not_add_up_is_refused() {
    let first = run(1, Fake::new(1), 1).await;
    let check = |edit: fn(&mut Run), want| {
        let mut second = Run { seeds: vec![2], ..first.clone() };
        edit(&mut second);
        let error = merge([&first, &second]).unwrap_err();
        assert!(error.contains(want), "{error}");
    };
    check(|run| run.seeds = vec![1], "same seed");
    check(|run| run.workload.turns = 2, "workload");
    check(|run| run.levels.clear(), "number of levels");
    check(|run| run.levels[0].started += 10.0, "--start-at");
    check(|run| run.levels[0].load = Load::Rate(1.0), "closed loop");
    check(|run| (run.label, run.levels[0].load) = ("b".into(), Load::Rate(1.0)), "closed loop");

    let json = Report::new(vec![first.clone()]).to_json();
    for (from, to, want) in [
        (r#""version":1"#, r#""version":2"#, "version 2"),
        (r#""seconds":10.0"#, r#""seconds":0"#, "no duration"),
        (r#""tally""#, r#""other""#, "not written by"),
    ] {
        let error = Report::from_json(json.replace(from, to).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(want), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_page_has_its_plots_and_shows_foreign_text_as_text() {
    const MARKUP: &str = r#""'></code><script>alert(1)</script>&amp;"#;
    let refused = run(1, Fake { refusal: Some(MARKUP), ..Fake::new(1) }, 1).await;
    let refused = Run { label: MARKUP.into(), model: MARKUP.into(), api: MARKUP.into(), ..refused };
    let page = Report::new(vec![run(1, Fake::new(1), 2).await, refused]).to_html().unwrap();
    let count = |fragment| page.matches(fragment).count();
    assert_eq!((count("<script"), count("&lt;script&gt;"), count("&amp;amp;")), (0, 5, 5));
    // The run that completed nothing has its two rates, and no times.
    assert_eq!((count("<svg"), count("<circle"), count("NaN")), (6, 4 * 2 + 2 + 2, 0));
}
