//! How the threads of a model's shards meet.

use std::any::Any;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use baton_core::Shard;

use crate::DeviceError;

type Offer = Arc<dyn Any + Send + Sync>;

/// One shard's end. All shards make the same calls in the same order. Each call blocks until the
/// others have made it too, and fails once any shard has failed.
#[derive(Clone, Default)]
pub struct ShardLink {
    pub shard: Shard,
    meeting: Option<Arc<Meeting>>,
}

#[derive(Default)]
struct Meeting {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    round: u64,
    /// Each with its shard's index.
    offered: Vec<(usize, Offer)>,
    /// What the last round gathered, once for each shard that has yet to fetch it.
    gathered: Vec<Vec<Offer>>,
    failure: Option<DeviceError>,
}

impl Meeting {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ShardLink {
    pub(super) fn all(count: usize) -> Vec<Self> {
        let meeting = Some(Arc::default());
        Shard::all(count).map(|shard| Self { shard, meeting: meeting.clone() }).collect()
    }

    /// For a shard that runs without the others, as in a benchmark. It stands in for all of them.
    pub fn alone(shard: Shard) -> Self {
        Self { shard, meeting: None }
    }

    /// Every shard's value, in their order.
    pub fn all_gather<T: Any + Send + Sync>(&self, value: T) -> Result<Vec<Arc<T>>, DeviceError> {
        let (Shard { index, count }, value) = (self.shard, Arc::new(value));
        let Some(meeting) = &self.meeting else { return Ok(vec![value; count]) };
        let mut state = meeting.lock();
        let round = state.round;
        state.offered.push((index, value));
        if state.offered.len() == count && state.failure.is_none() {
            let mut offered = mem::take(&mut state.offered);
            offered.sort_by_key(|&(index, _)| index);
            state.gathered = vec![offered.into_iter().map(|(_, value)| value).collect(); count];
            state.round += 1;
            meeting.changed.notify_all();
        }
        while state.round == round {
            state.failure.clone().map_or(Ok(()), Err)?;
            state = meeting.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let gathered = state.gathered.pop().expect("each shard fetches a round once");
        Ok(gathered.into_iter().map(|x| x.downcast().expect("shards are in step")).collect())
    }

    pub fn barrier(&self) -> Result<(), DeviceError> {
        self.all_gather(()).map(drop)
    }

    pub fn min(&self, value: usize) -> Result<usize, DeviceError> {
        Ok(self.all_gather(value)?.into_iter().fold(value, |least, other| least.min(*other)))
    }

    /// Only the first shard calls `make`, and all get what it returns.
    pub fn broadcast<T: Any + Clone + Send + Sync>(
        &self,
        make: impl FnOnce() -> T,
    ) -> Result<T, DeviceError> {
        let made = self.all_gather((self.shard.index == 0).then(make))?.swap_remove(0);
        Ok(Arc::unwrap_or_clone(made).expect("the first shard has made it"))
    }

    /// Ends the other shards' waits. Returns the first failure, of which later ones may be echoes.
    pub(super) fn fail(&self, error: DeviceError) -> DeviceError {
        let Some(meeting) = &self.meeting else { return error };
        let first = meeting.lock().failure.get_or_insert(error).clone();
        meeting.changed.notify_all();
        first
    }

    /// Forgets a failure. No shard may be in a call.
    pub(super) fn reset(&self) {
        self.meeting.iter().for_each(|meeting| *meeting.lock() = State::default());
    }
}
