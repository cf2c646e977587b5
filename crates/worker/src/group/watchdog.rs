//! Decides when an epoch is lost. It counts ticks and reads no clock, so a process that was itself
//! held up does not blame the others for the time that it missed.

use super::mesh::PeerProgress;

/// Ticks without a word from a rank, which is then dead, frozen or cut off. A gateway waits a
/// little longer, so that it does not move that rank's streams to one that is about to withdraw.
const SILENT_TICKS_MAX: u32 = 4;
/// Ticks in which this rank is in a step and no rank gets anything done.
const STUCK_TICKS_MAX: u32 = 10;

/// Counts the ticks for which a counter has stood still.
#[derive(Clone, Copy, Default)]
pub(super) struct StallCounter {
    last: u64,
    ticks: u32,
}

impl StallCounter {
    pub fn tick(&mut self, counter: u64) -> u32 {
        self.ticks = if counter == self.last { self.ticks + 1 } else { 0 };
        self.last = counter;
        self.ticks
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Silent { rank: u32, ticks: u32 },
    Stuck { ticks: u32 },
}

#[derive(Default)]
pub(super) struct Watchdog {
    silences: Vec<StallCounter>,
    progress: StallCounter,
}

impl Watchdog {
    /// `progress` is this rank's count, and is given only while it is in a step.
    ///
    /// A rank cannot tell whether it waits for itself or for another, and need not: a step is
    /// honest, however long, while any rank's count rises.
    pub fn tick(
        &mut self,
        peers: &[(u32, PeerProgress)],
        progress: Option<u64>,
    ) -> Option<Verdict> {
        self.silences.resize_with(peers.len(), StallCounter::default);
        for (silence, &(rank, heard)) in self.silences.iter_mut().zip(peers) {
            let ticks = silence.tick(heard.count);
            if ticks >= SILENT_TICKS_MAX {
                return Some(Verdict::Silent { rank, ticks });
            }
        }
        let Some(own) = progress else {
            self.progress.ticks = 0;
            return None;
        };
        let counts = peers.iter().map(|(_, heard)| heard.state.pulse);
        let ticks = self.progress.tick(counts.fold(own, u64::wrapping_add));
        (ticks >= STUCK_TICKS_MAX).then_some(Verdict::Stuck { ticks })
    }
}

#[cfg(test)]
mod tests {
    use baton_proto::v1::RankState;

    use super::*;

    /// Gives, for each tick, how often the other rank has spoken, its progress, and this rank's.
    #[track_caller]
    fn check(at: fn(u64) -> (u64, u64, Option<u64>), want: Option<(u64, Verdict)>) {
        let mut watchdog = Watchdog::default();
        let got = (1..1000).find_map(|tick| {
            let (count, pulse, own) = at(tick);
            let heard = PeerProgress { count, state: RankState { pulse, ..RankState::default() } };
            Some((tick, watchdog.tick(&[(1, heard)], own)?))
        });
        assert_eq!(got, want);
    }

    #[test]
    fn silence_or_a_standstill_ends_an_epoch_and_nothing_else_does() {
        let silent = || Verdict::Silent { rank: 1, ticks: 4 };
        check(|tick| (tick, 7, None), None); // idle
        check(|tick| (tick, tick / 9, Some(7)), None); // the other rank's long step
        check(|tick| (tick, 7, Some(tick / 9)), None); // this rank's
        check(|tick| (tick / 4, tick, Some(tick)), None); // late, but there
        check(|_| (0, 0, None), Some((4, silent()))); // never heard from
        check(|tick| (tick.min(20), 0, Some(tick)), Some((24, silent())));
        check(|tick| (tick, tick.min(20), Some(7)), Some((30, Verdict::Stuck { ticks: 10 })));
    }
}
