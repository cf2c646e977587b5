use std::time::Duration;

use baton_core::CacheKind::{Full, Window};
use baton_core::{
    Backlog, BlockKind, CacheGroups, Image, ImageDigest, PageChanges, PageHash, Request, page_names,
};
use baton_router::{
    ALONE_WAIT_MAX, AffinityKey, AttemptFailure, Class, ImageProfile, Profile, Query, Report,
    Retries, Router, Ticket, WorkerState,
};

use crate::{CONTEXT, profile, router};

pub fn query<'a>(request: &'a Request, retries: &'a Retries) -> Query<'a> {
    let (model, fingerprint, max_model_len) = ("model", "v1", CONTEXT);
    let (class, affinity, sibling) = (Class::Any, None, None);
    Query {
        request,
        model,
        fingerprint,
        image_processor: "",
        max_model_len,
        class,
        affinity,
        sibling,
        retries,
    }
}

/// The index of the chosen worker, and the ticket.
fn place(router: &mut Router<usize>, request: &Request, key: Option<&str>) -> (usize, Ticket) {
    let (retries, affinity) = (Retries::default(), key.map(AffinityKey::new));
    let ticket = router.place(Query { affinity, ..query(request, &retries) }).unwrap();
    (router.get(ticket.worker()).unwrap().attached, ticket)
}

fn homes(router: &mut Router<usize>) -> Vec<usize> {
    let home = |session| {
        let (index, ticket) = place(router, &Request::new(vec![1]), Some(&format!("s{session}")));
        router.release(ticket);
        index
    };
    (0..10_000).map(home).collect()
}

fn pages(request: &Request) -> PageChanges {
    let gained = page_names("v1/cpu", request).iter().map(PageHash::prefix).collect();
    PageChanges { gained, lost: Vec::new() }
}

#[test]
fn a_fifth_worker_takes_a_fifth_of_the_sessions_and_no_other_moves() {
    let (before, after) = (homes(&mut router(4, 1).0), homes(&mut router(5, 2).0));
    let moved: Vec<_> = before.iter().zip(&after).filter(|(old, new)| old != new).collect();
    println!("{} of {} sessions moved", moved.len(), before.len());
    assert!(moved.len() <= 2500 && moved.iter().all(|&(_, &new)| new == 4));
    for worker in 0..5 {
        let share = after.iter().filter(|&&home| home == worker).count();
        assert!((1800..2200).contains(&share), "worker {worker} has {share}");
    }
}

#[test]
fn gateways_agree_whatever_order_they_met_the_workers_in() {
    let mut reversed = Router::new(7);
    for index in (0..4).rev() {
        reversed.add(profile(index), index);
    }
    let homes_in_order = homes(&mut router(4, 1).0);
    assert_eq!(homes(&mut reversed), homes_in_order);
    // Gateways of different releases must agree too.
    assert_eq!(homes_in_order[..8], [0, 2, 0, 3, 0, 3, 1, 2]);
}

#[test]
fn a_hot_key_fills_its_worker_only_to_the_bound() {
    let (mut router, _) = router(4, 0);
    let request = Request::new(vec![1]);
    let chosen: Vec<_> = (0..200).map(|_| place(&mut router, &request, Some("hot")).0).collect();
    assert!(chosen[..8].iter().all(|&index| index == chosen[0]));
    assert!(router.workers().all(|worker| worker.tickets() <= (200_u32 / 4 * 5).div_ceil(4) + 8));
}

#[test]
fn a_cached_prefix_is_weighed_against_load() {
    // Tokens cached on worker 0 of a prompt of 1024, its requests, and whether it is chosen.
    for (cached, running, chosen) in
        [(1024, 1, true), (1024, 30, true), (1024, 40, false), (512, 15, true), (112, 1, false)]
    {
        let (mut router, ids) = router(2, 0);
        let pages = pages(&Request::new(vec![5; cached]));
        router.report(ids[0], Report { running, pages, ..Report::default() });
        let (index, _ticket) = place(&mut router, &Request::new(vec![5; 1024]), None);
        assert_eq!(index == 0, chosen, "{cached} cached, {running} running");
    }
}

#[test]
fn requests_that_arrive_together_follow_their_long_prefix() {
    let (mut router, _) = router(4, 0);
    let user = |name| Request::new([vec![5; 4000], vec![name; 50]].concat());
    let chosen: Vec<_> = (10..50).map(|name| place(&mut router, &user(name), None).0).collect();
    assert_eq!(chosen, [chosen[0]; 40]);
}

#[test]
fn the_answers_to_a_prompt_fill_one_worker_before_the_next() {
    let (mut router, _) = router(3, 0);
    let (request, retries, mut sibling) = (Request::new(vec![5; 20]), Retries::default(), None);
    let mut answer = |_| {
        sibling = Some(router.place(Query { sibling, ..query(&request, &retries) })?.worker());
        sibling
    };
    let chosen: Vec<_> = (0..100).filter_map(&mut answer).collect();
    assert_eq!(chosen.chunk_by(PartialEq::eq).map(<[_]>::len).collect::<Vec<_>>(), [64, 36]);
}

#[test]
fn a_prefix_counts_only_as_far_as_the_window_groups_can_resume() {
    let request = Request::new(vec![5; 1024]);
    let names = pages(&request).gained;
    let window = Window(64);
    // Each worker has the full group's 64 pages, if there is one, and this range of the window's.
    for (windows, chosen) in [([0..20, 60..64], 1), ([16..20, 61..64], 0), ([0..20, 30..40], 1)] {
        for kinds in [&[Full, window][..], &[window]] {
            let mut router = Router::new(0);
            for (index, range) in windows.iter().enumerate() {
                let id = router.add(
                    Profile { cache_groups: CacheGroups::new(kinds), ..profile(index) },
                    index,
                );
                let mut gained = if kinds.contains(&Full) { names.clone() } else { Vec::new() };
                gained.extend(range.clone().map(|at| PageHash::prefix_in_kind(names[at], window)));
                let pages = PageChanges { gained, lost: Vec::new() };
                router.report(id, Report { pages, ..Report::default() });
            }
            assert_eq!(place(&mut router, &request, None).0, chosen, "{windows:?} of {kinds:?}");
        }
    }
}

#[test]
fn with_a_state_a_prefix_counts_only_as_far_as_its_last_snapshot() {
    let request = Request::new(vec![5; 1024]);
    let names = pages(&request).gained;
    // Each worker has so many pages of the full group, and a snapshot after so many.
    for (caches, chosen) in [([(64, 8), (40, 40)], 1), ([(20, 20), (30, 60)], 0)] {
        let mut router = Router::new(0);
        for (index, (full, snapshot)) in caches.into_iter().enumerate() {
            let cache_groups = CacheGroups::default().with_state(150);
            let id = router.add(Profile { cache_groups, ..profile(index) }, index);
            let snapshot = PageHash::prefix_in_kind(names[snapshot - 1], BlockKind::State);
            let gained = [&names[..full], &[snapshot]].concat();
            let pages = PageChanges { gained, lost: Vec::new() };
            router.report(id, Report { pages, ..Report::default() });
        }
        assert_eq!(place(&mut router, &request, None).0, chosen, "{caches:?}");
    }
}

#[test]
fn what_was_just_sent_counts_as_load_and_as_cache() {
    let (mut router, _) = router(4, 0);
    let prompts = [0, 1, 2, 3].map(|token| Request::new(vec![token; 1024]));
    let mut burst = || prompts.each_ref().map(|prompt| place(&mut router, prompt, None));
    let (first, second) = (burst(), burst());
    let [mut chosen, again] = [&first, &second].map(|all| all.each_ref().map(|(index, _)| *index));
    assert_eq!(chosen, again);
    chosen.sort_unstable();
    assert_eq!(chosen, [0, 1, 2, 3]);

    first.into_iter().chain(second).for_each(|(_, ticket)| router.release(ticket));
    assert!(router.workers().all(|worker| worker.is_settled()));
}

#[test]
fn images_go_only_to_a_worker_with_their_processor_and_room_for_them() {
    let (mut router, _) = router(1, 0);
    let mut add = |index, processor: &str, max_images| {
        let images = Some(ImageProfile { processor: processor.into(), max_images });
        router.add(Profile { images, ..profile(index) }, index)
    };
    let [_, _, fitting] = [add(1, "other", 9), add(2, "same", 1), add(3, "same", 2)];
    router.report(fitting, Report { running: 60, ..Report::default() });
    let (digest, file) = (ImageDigest([0; 32]), Default::default());
    let image = Image { digest, file, width: 1, height: 1, span: 0..1, tiles: None };
    for (count, want) in [(2, Some(fitting)), (3, None)] {
        let request = Request { images: vec![image.clone(); count], ..Request::new(vec![1]) };
        let retries = Retries::default();
        let ticket = router.place(Query { image_processor: "same", ..query(&request, &retries) });
        assert_eq!(ticket.map(|ticket| ticket.worker()), want);
    }
}

#[test]
fn a_stream_prefers_its_class_and_never_leaves_its_fingerprint() {
    let (mut router, ids) = router(1, 0);
    let gpu = router.add(Profile { numerics_class: "v1/gpu".into(), ..profile(1) }, 1);
    router.add(Profile { fingerprint: "v2".into(), ..profile(2) }, 2);
    let (request, retries) = (Request::new(vec![1]), Retries::default());
    let choose = |router: &mut Router<_>, class| {
        router.place(Query { class, ..query(&request, &retries) }).map(|ticket| ticket.worker())
    };
    router.report(ids[0], Report { running: 60, ..Report::default() });
    assert_eq!(choose(&mut router, Class::Preferred("v1/cpu")), Some(ids[0]));

    router.report(ids[0], Report { state: WorkerState::Draining, ..Report::default() });
    assert_eq!(choose(&mut router, Class::Preferred("v1/cpu")), Some(gpu));
    assert_eq!(choose(&mut router, Class::Required("v1/cpu")), None);
    router.remove(gpu);
    assert_eq!(choose(&mut router, Class::Any), None);
}

#[test]
fn a_full_worker_is_asked_only_if_all_are_full() {
    let (mut router, ids) = router(2, 0);
    let waiting = Backlog { requests: 1, tokens: profile(0).limits.max_queued_tokens };
    let fresh = Request::new(vec![1, 2]);
    router.report(ids[0], Report { waiting, ..Report::default() });
    router.report(ids[1], Report { running: 60, ..Report::default() });
    assert_eq!(place(&mut router, &fresh, None).0, 1);
    // A resumed stream may fill the queue further.
    assert_eq!(place(&mut router, &Request { prompt_len: 1, ..fresh.clone() }, None).0, 0);

    router.report(ids[1], Report { running: 60, waiting, ..Report::default() });
    assert_eq!(place(&mut router, &fresh, None).0, 0);
}

#[test]
fn a_suspect_gets_a_worker_to_itself_until_it_has_proved_harmless() {
    let (mut router, ids) = router(2, 0);
    let (request, mut retries) = (Request::new(vec![1]), Retries::default());
    for _ in 0..2 {
        let crash = AttemptFailure::Crashed { worker: ids[0], tokens_generated: 0, alone: false };
        retries.after(crash, Duration::ZERO, 0.0).unwrap();
        retries.accepted();
    }
    router.report(ids[0], Report { running: 1, ..Report::default() });
    router.report(ids[1], Report { running: 9, ..Report::default() });
    let mut ticket = router.place(query(&request, &retries)).unwrap();
    assert_eq!(ticket.worker(), ids[0]);
    assert!(!router.may_send(&mut ticket, ALONE_WAIT_MAX / 2));

    router.report(ids[0], Report::default());
    assert!(router.may_send(&mut ticket, ALONE_WAIT_MAX / 2));
    assert!(matches!(ticket.crash(), AttemptFailure::Crashed { alone: true, .. }));
    assert_eq!(place(&mut router, &request, None).0, 1);
    assert!(ticket.count_tokens(64));
    router.progressed(&mut ticket);
    assert_eq!(place(&mut router, &request, None).0, 0);
}
