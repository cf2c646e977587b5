//! Registering and following.

use std::net::SocketAddr;

use baton_cluster::etcd::{Etcd, EtcdConfig};
use baton_cluster::members::{KnownModel, Member, Registration, Roster, follow};
use baton_testkit::{EtcdServer, Flow, PATIENCE, Proxy, eventually};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::connect;

fn member(id: &str) -> Member {
    Member { id: id.into(), address: id.into(), ..Member::default() }
}

/// Stays registered until the test ends.
fn keep(etcd: &Etcd, id: &str) {
    let (mut registration, member) = (Registration::new(etcd.clone()), member(id));
    tokio::spawn(async move { registration.keep(&member).await });
}

struct Follower(watch::Receiver<Roster>);

impl Follower {
    fn of(etcd: Etcd) -> Self {
        let (roster, copy) = watch::channel(Roster::default());
        tokio::spawn(follow(etcd, roster));
        Self(copy)
    }

    async fn until(&mut self, condition: impl FnMut(&Roster) -> bool) -> Roster {
        let met = timeout(PATIENCE, self.0.wait_for(condition)).await;
        met.expect("the roster gets there").unwrap().clone()
    }

    async fn until_current_with(&mut self, want: &[&str]) {
        self.until(|roster| roster.problem.is_none() && ids(roster) == want).await;
    }
}

fn ids(roster: &Roster) -> Vec<&str> {
    roster.members().map(|member| member.id.as_str()).collect()
}

async fn leases(etcd: &Etcd) -> Vec<i64> {
    let list = async || etcd.call(|mut etcd| async move { etcd.leases().await }).await.ok();
    eventually("etcd answers", list).await.leases().iter().map(|lease| lease.id()).collect()
}

#[tokio::test]
async fn a_follower_sees_members_of_its_cluster_join_change_and_leave() {
    let server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    for other in ["tes", "test2", "test/members"] {
        let other = Etcd::new(EtcdConfig::new([server.url()], other)).unwrap();
        Registration::new(other).publish(&member("stranger")).await;
    }
    server.ctl("put /baton/test/members/junk {\"version\":99}").await;
    keep(&etcd, "a");
    let mut follower = Follower::of(etcd.clone());
    follower.until_current_with(&["a"]).await;

    let mut b = Registration::new(etcd);
    b.publish(&member("b")).await;
    follower.until_current_with(&["a", "b"]).await;
    b.publish(&Member { draining: true, ..member("b") }).await;
    follower.until(|roster| roster.members().any(|member| member.draining)).await;
    b.leave().await.unwrap();
    assert_eq!(server.ctl("get /baton/test/members/b").await, "");
    follower.until_current_with(&["a"]).await;
}

#[tokio::test]
async fn a_record_returns_when_it_or_its_lease_is_lost() {
    let server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    let registered =
        async || server.ctl("get /baton/test/members/a").await.lines().next().map(drop);
    keep(&etcd, "a");
    eventually("it registers", registered).await;

    let first = leases(&etcd).await;
    for lease in &first {
        server.ctl(&format!("lease revoke {lease:x}")).await;
    }
    eventually("it registers under another lease", registered).await;
    assert_ne!(leases(&etcd).await, first);

    assert_eq!(server.ctl("del /baton/test/members/a").await, "1\n");
    eventually("it writes its record again", registered).await;
}

#[tokio::test]
async fn a_model_outlives_its_members_under_one_lease() {
    let server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    for (id, alias) in [("a", "old"), ("b", "new")] {
        let member = Member { model: "m".into(), aliases: vec![alias.into()], ..member(id) };
        let mut registration = Registration::new(etcd.clone());
        registration.publish(&member).await;
        registration.leave().await.unwrap();
    }
    let mut follower = Follower::of(etcd.clone());
    let roster = follower.until(|roster| roster.models().next().is_some()).await;
    let want = KnownModel { name: "m".into(), aliases: vec!["new".into()], takes_tensors: false };
    assert_eq!((ids(&roster), roster.models().collect()), (vec![], vec![want]));

    let [lease] = leases(&etcd).await[..] else { panic!("there is not exactly one lease") };
    assert!(server.ctl(&format!("lease timetolive {lease:x}")).await.contains("TTL(86400s)"));
    server.ctl(&format!("lease revoke {lease:x}")).await;
    follower.until(|roster| roster.models().next().is_none()).await;
}

#[tokio::test]
async fn a_restarted_member_is_not_removed_with_the_lease_of_the_run_before() {
    let server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    let (mut old, mut new) = (Registration::new(etcd.clone()), Registration::new(etcd));
    old.publish(&member("a")).await;
    new.publish(&member("a")).await;
    old.leave().await.unwrap();
    assert_ne!(server.ctl("get /baton/test/members/a").await, "");
}

#[tokio::test]
async fn members_are_remembered_while_etcd_is_dead_or_frozen() {
    let mut server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    keep(&etcd, "a");
    let mut follower = Follower::of(etcd.clone());
    follower.until_current_with(&["a"]).await;

    server.stop();
    assert_eq!(ids(&follower.until(|roster| roster.problem.is_some()).await), ["a"]);
    keep(&etcd, "b");
    server.restart().await;
    follower.until_current_with(&["a", "b"]).await;

    server.freeze();
    assert_eq!(ids(&follower.until(|roster| roster.problem.is_some()).await), ["a", "b"]);
    keep(&etcd, "c");
    server.thaw();
    follower.until_current_with(&["a", "b", "c"]).await;
}

#[tokio::test]
async fn changes_that_were_compacted_behind_a_broken_watch_are_not_missed() {
    let server = EtcdServer::start().await;
    let (etcd, proxy) = (connect(&[&server.url()]), Proxy::to(server.address()).await);
    let mut follower = Follower::of(connect(&[&proxy.url()]));
    let mut a = Registration::new(etcd.clone());
    a.publish(&member("a")).await;
    follower.until_current_with(&["a"]).await;

    proxy.set(Flow::Cut);
    follower.until(|roster| roster.problem.is_some()).await;
    a.leave().await.unwrap();
    keep(&etcd, "b");
    let registered =
        async || server.ctl("get /baton/test/members/b").await.lines().next().map(drop);
    eventually("b registers", registered).await;
    server.compact().await;
    proxy.set(Flow::Open);
    assert_eq!(ids(&follower.until(|roster| roster.problem.is_none()).await), ["b"]);
}

/// Relays to `target`, which gets a request that it ignores in place of each request for progress.
/// Counts those.
async fn without_progress(target: SocketAddr) -> (String, watch::Receiver<u32>) {
    // A gRPC message of two bytes: the empty field 3 of a `WatchRequest`.
    const PROGRESS: [u8; 7] = [0, 0, 0, 0, 2, 3 << 3 | 2, 0];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (count, counted)) = (listener.local_addr().unwrap(), watch::channel(0));
    // One connection only, so that a follower which connects anew is lost.
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
        let (mut from_etcd, mut to_etcd) = TcpStream::connect(target).await?.into_split();
        tokio::spawn(async move { io::copy(&mut from_etcd, &mut to_client).await });
        let mut bytes = Vec::with_capacity(1 << 16);
        while from_client.read_buf(&mut bytes).await? > 0 {
            if let Some(at) = bytes.windows(PROGRESS.len()).position(|sent| sent == PROGRESS) {
                bytes[at + 5] = 15 << 3 | 2;
                count.send_modify(|count| *count += 1);
            }
            to_etcd.write_all(&bytes).await?;
            bytes.clear();
        }
        io::Result::Ok(())
    });
    (address.to_string(), counted)
}

#[tokio::test]
async fn an_idle_watch_is_kept_though_etcd_reports_no_progress() {
    let server = EtcdServer::start().await;
    let (etcd, (relay, mut unanswered)) =
        (connect(&[&server.url()]), without_progress(server.address()).await);
    keep(&etcd, "a");
    let mut follower = Follower::of(connect(&[&relay]));
    follower.until_current_with(&["a"]).await;
    tokio::select! {
        roster = follower.until(|roster| roster.problem.is_some()) => panic!("{roster:?}"),
        asked = unanswered.wait_for(|&count| count == 2) => drop(asked.unwrap()),
    }
    keep(&etcd, "b");
    follower.until_current_with(&["a", "b"]).await;
}
