use std::future::ready;

use baton_cluster::groups::{Bid, Formation, Obstacle, Rendezvous, Seat};
use baton_testkit::EtcdServer;
use tokio::sync::SetOnce;

use crate::connect;

fn bid(address: &str, nonce: u64) -> Bid {
    Bid { seat: Seat { address: address.into(), nonce }, last_epoch: 0, settings: Vec::new() }
}

async fn meet(place: &Rendezvous, rank: u32, bid: Bid) -> Formation {
    place.meet((rank, 2), &bid, || ready(bid.seat.address.clone().into_bytes()), |_| ()).await
}

/// A rank 0 reads the bids, and is held up until a second rank 0 has formed the group from them.
async fn check_a_late_declaration_is_refused(place: Rendezvous) {
    let (has_read, overtaken, waits) = (SetOnce::new(), SetOnce::new(), SetOnce::new());
    let slow_ticket = || async {
        has_read.set(()).ok();
        overtaken.wait().await;
        Vec::new()
    };
    let waiting = |obstacle: &Obstacle| {
        if overtaken.initialized() {
            waits.set(obstacle.clone()).ok();
        }
    };
    let late = bid("late", 1);
    let others = async {
        let prompt = async {
            has_read.wait().await;
            meet(&place, 0, bid("prompt", 2)).await
        };
        let (first, second) = tokio::join!(prompt, meet(&place, 1, bid("other", 3)));
        assert_eq!((first.epoch, &first.ticket[..], &first), (1, &b"prompt"[..], &second));
        overtaken.set(()).unwrap();
        assert_eq!(waits.wait().await, &Obstacle::Absent(1));
    };
    tokio::select! {
        formation = place.meet((0, 2), &late, slow_ticket, waiting) => panic!("two groups: {formation:?}"),
        () = others => {}
    }
}

#[tokio::test]
async fn one_set_of_bids_makes_one_epoch() {
    let etcd = EtcdServer::start().await;
    check_a_late_declaration_is_refused(Rendezvous::in_etcd(connect(&[&etcd.url()]), "g")).await;
    check_a_late_declaration_is_refused(Rendezvous::in_memory()).await;
}
