//! When a prompt goes to a prefill worker, and to which.

use baton_core::{Backlog, PageChanges, PageHash, Request, page_names};
use baton_router::{
    AttemptFailure, Profile, Report, Retries, Role, Router, Ticket, WorkerId, WorkerState,
};

use crate::profile;
use crate::routing::query;

fn router(roles: &[Role]) -> (Router<usize>, Vec<WorkerId>) {
    let mut router = Router::new(0);
    let add = |(index, &role)| router.add_as(profile(index), role, index);
    let ids = roles.iter().enumerate().map(add).collect();
    (router, ids)
}

fn prompt(token: u32, len: usize) -> Request {
    Request::new(vec![token; len])
}

fn place(router: &mut Router<usize>, request: &Request) -> Ticket {
    router.place(query(request, &Retries::default())).unwrap()
}

fn prefill_worker(router: &mut Router<usize>, request: &Request) -> Option<WorkerId> {
    let ticket = place(router, request);
    let chosen = ticket.prefill_worker();
    router.release(ticket);
    assert!(router.workers().all(|worker| worker.is_settled()));
    chosen
}

fn caches(request: &Request) -> Report {
    let gained = page_names("v1/cpu", request).iter().map(PageHash::prefix).collect();
    Report { pages: PageChanges { gained, lost: Vec::new() }, ..Report::default() }
}

#[test]
fn only_a_long_uncached_part_goes_to_a_prefill_worker() {
    let (mut router, ids) = router(&[Role::Generation, Role::Prefill]);
    router.report(ids[0], caches(&prompt(1, 64)));
    for (request, is_remote) in [
        (prompt(2, 511), false),
        (prompt(2, 512), true),
        (prompt(1, 575), false),
        (prompt(1, 576), true),
    ] {
        assert_eq!(prefill_worker(&mut router, &request), is_remote.then_some(ids[1]));
    }
    // The first one's pages are not there yet, so the second goes the same way.
    let tickets = [(); 2].map(|()| place(&mut router, &prompt(3, 1000)));
    assert_eq!(tickets.map(|ticket| ticket.prefill_worker()), [Some(ids[1]); 2]);
}

#[test]
fn a_prefill_worker_takes_no_request_and_serves_only_generation_workers_of_its_class() {
    let (long, mut retries) = (prompt(1, 1000), Retries::default());
    let alone = router(&[Role::Prefill]).0.place(query(&long, &retries));
    assert!(alone.is_none());
    assert_eq!(prefill_worker(&mut router(&[Role::Both, Role::Prefill]).0, &long), None);

    let (mut router, ids) = router(&[Role::Generation, Role::Prefill]);
    let crash = AttemptFailure::Crashed { worker: ids[1], tokens_generated: 0, alone: false };
    for _ in 0..2 {
        retries.after(crash, Default::default(), 0.0).unwrap();
    }
    let suspect = router.place(query(&long, &retries)).unwrap();
    assert_eq!(suspect.prefill_worker(), None);
    router.release(suspect);

    router.report(ids[1], Report { state: WorkerState::Draining, ..Report::default() });
    router.add_as(Profile { numerics_class: "v1/gpu".into(), ..profile(2) }, Role::Prefill, 2);
    assert_eq!(prefill_worker(&mut router, &long), None);
}

#[test]
fn prompts_follow_the_cache_then_the_load_and_stay_local_once_the_pool_is_backed_up() {
    let (mut router, ids) = router(&[Role::Generation, Role::Prefill, Role::Prefill]);
    for &id in &ids[1..] {
        let request = prompt(100 + router.get(id).unwrap().attached as u32, 1000);
        router.report(id, caches(&request));
        assert_eq!(prefill_worker(&mut router, &request), Some(id));
    }

    // Each takes 16 steps of 2,048 tokens.
    let mut tickets: Vec<_> =
        (0..17).map(|token| place(&mut router, &prompt(token, 4096))).collect();
    let count = |id| tickets.iter().filter(|ticket| ticket.prefill_worker() == id).count();
    assert_eq!([Some(ids[1]), Some(ids[2]), None].map(count), [8, 8, 1]);
    let freed = tickets[0].prefill_worker();
    assert!(tickets[0].count_tokens(1));
    router.progressed(&mut tickets[0]);
    tickets.push(place(&mut router, &prompt(50, 4096)));
    assert_eq!(tickets[17].prefill_worker(), freed);
    tickets.into_iter().for_each(|ticket| router.release(ticket));

    // Other gateways' prompts count too.
    for &id in &ids[1..] {
        let waiting = Backlog { requests: 8, tokens: 16 * 2048 };
        router.report(id, Report { waiting, ..Report::default() });
    }
    assert_eq!(prefill_worker(&mut router, &prompt(60, 4096)), None);
}
