//! What a group's ranks have written down, and what a rank that wants to join makes of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One attempt of one process to be a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// The `HOST:PORT` that the other ranks dial.
    pub address: String,
    /// Drawn anew for each attempt, so that nothing left of an earlier one can pass for it.
    pub nonce: u64,
}

/// A rank's offer to join the next epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bid {
    pub seat: Seat,
    /// The latest epoch that the process was in, so that epochs rise even if etcd loses its data.
    pub last_epoch: u64,
    /// What must be the same on every rank, by name. The first difference is the one reported.
    pub settings: Vec<(String, String)>,
}

/// An epoch, as rank 0 has declared it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Formation {
    pub epoch: u64,
    /// By rank.
    pub seats: Vec<Seat>,
    /// For the ranks' devices.
    pub ticket: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Ledger {
    pub bids: BTreeMap<u32, Bid>,
    pub formation: Option<Formation>,
    /// Of the formation, and zero if there has been none.
    pub revision: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Join(Formation),
    /// It still lacks its ticket.
    Declare(Formation),
    Wait(Obstacle),
}

/// Why a group has not formed yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("waiting for rank {0}")]
    Absent(u32),
    #[error(
        "{setting} is {theirs:?} on rank {rank} ({address}) and {ours:?} here; \
         start every rank with the same"
    )]
    Mismatch { rank: u32, address: String, setting: String, theirs: String, ours: String },
    #[error("the worker at {0} claims this rank too; give each its own --data-parallel-rank")]
    Contested(String),
    #[error(transparent)]
    Etcd(#[from] crate::etcd::EtcdError),
}

impl Ledger {
    pub fn turn(&self, rank: u32, size: u32, own: &Bid) -> Turn {
        if let Some(formation) = self.formation_with(rank, &own.seat) {
            return Turn::Join(formation.clone());
        }
        match self.gather(rank, size, own) {
            Err(obstacle) => Turn::Wait(obstacle),
            Ok(_) if rank > 0 => Turn::Wait(Obstacle::Absent(0)),
            Ok(bids) => {
                let stored = self.formation.as_ref().map_or(0, |formation| formation.epoch);
                let latest = bids.iter().map(|bid| bid.last_epoch).fold(stored, u64::max);
                let seats = bids.iter().map(|bid| bid.seat.clone()).collect();
                Turn::Declare(Formation { epoch: latest + 1, seats, ticket: Vec::new() })
            }
        }
    }

    fn formation_with(&self, rank: u32, seat: &Seat) -> Option<&Formation> {
        self.formation.as_ref().filter(|formation| formation.seats.get(rank as usize) == Some(seat))
    }

    /// A bid is good for one epoch, so a dead rank's spoils one attempt at most.
    fn open_bid(&self, rank: u32) -> Option<&Bid> {
        self.bids.get(&rank).filter(|bid| self.formation_with(rank, &bid.seat).is_none())
    }

    /// Every rank's bid, in order.
    fn gather<'a>(&'a self, rank: u32, size: u32, own: &'a Bid) -> Result<Vec<&'a Bid>, Obstacle> {
        let bid = |of| if of == rank { Some(own) } else { self.open_bid(of) };
        if let Some(mismatch) = (0..size).find_map(|of| own.mismatch(of, bid(of)?)) {
            return Err(mismatch);
        }
        let rival = self.open_bid(rank).filter(|bid| bid.seat.address != own.seat.address);
        (0..size).map(|of| bid(of).ok_or(Obstacle::Absent(of))).collect::<Result<_, _>>().map_err(
            |absent| rival.map_or(absent, |rival| Obstacle::Contested(rival.seat.address.clone())),
        )
    }
}

impl Bid {
    fn mismatch(&self, rank: u32, other: &Self) -> Option<Obstacle> {
        self.settings.iter().find_map(|(setting, ours)| {
            let theirs = other.settings.iter().find(|(name, _)| name == setting);
            let theirs = theirs.map_or("", |(_, value)| value);
            (theirs != ours).then(|| Obstacle::Mismatch {
                rank,
                address: other.seat.address.clone(),
                setting: setting.clone(),
                theirs: theirs.to_owned(),
                ours: ours.clone(),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bid(nonce: u64) -> Bid {
        let seat = Seat { address: format!("host:{}", nonce % 10), nonce };
        Bid { seat, last_epoch: 0, settings: vec![("--flag".into(), "1".into())] }
    }

    fn formation(epoch: u64, nonces: &[u64]) -> Formation {
        let seats = nonces.iter().map(|&nonce| bid(nonce).seat).collect();
        Formation { epoch, seats, ticket: Vec::new() }
    }

    /// The last digit of a nonce is its rank.
    fn ledger(nonces: &[u64], formation: Option<Formation>) -> Ledger {
        let bids = nonces.iter().map(|&nonce| (nonce as u32 % 10, bid(nonce))).collect();
        Ledger { bids, formation, revision: 0 }
    }

    #[test]
    fn rank_zero_declares_an_epoch_once_every_rank_has_a_new_bid() {
        let first = || formation(4, &[10, 11, 12]);
        for (bids, formed, own, want) in [
            (&[10, 12][..], None, 10, Turn::Wait(Obstacle::Absent(1))),
            (&[10, 11, 12], None, 11, Turn::Wait(Obstacle::Absent(0))),
            (&[10, 11, 12], None, 10, Turn::Declare(formation(1, &[10, 11, 12]))),
            (&[20, 11, 12], Some(first()), 11, Turn::Join(first())),
            (&[20, 21, 12], Some(first()), 20, Turn::Wait(Obstacle::Absent(2))),
            (&[10, 21, 22], Some(first()), 21, Turn::Wait(Obstacle::Absent(0))),
            (&[20, 21, 22, 23], Some(first()), 20, Turn::Declare(formation(5, &[20, 21, 22]))),
        ] {
            assert_eq!(ledger(bids, formed).turn(own as u32 % 10, 3, &bid(own)), want, "{bids:?}");
        }
    }

    #[test]
    fn epochs_rise_though_the_store_has_lost_them() {
        let mut ledger = ledger(&[10, 11], None);
        ledger.bids.get_mut(&1).unwrap().last_epoch = 7;
        assert_eq!(ledger.turn(0, 2, &bid(10)), Turn::Declare(formation(8, &[10, 11])));
    }

    #[test]
    fn a_mismatch_or_a_rival_is_named_before_an_absence() {
        let mut ledger = ledger(&[10, 12], None);
        let rival = Bid { seat: Seat { address: "other:1".into(), nonce: 5 }, ..bid(10) };
        assert_eq!(ledger.turn(0, 3, &rival), Turn::Wait(Obstacle::Contested("host:0".into())));

        ledger.bids.get_mut(&2).unwrap().settings[0].1 = "2".into();
        let Turn::Wait(obstacle) = ledger.turn(0, 3, &bid(10)) else { panic!("it went ahead") };
        assert!(
            obstacle.to_string().starts_with(r#"--flag is "2" on rank 2 (host:2) and "1" here"#)
        );
    }
}
