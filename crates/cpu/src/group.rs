//! The executors that work with this one. It takes rows to the ranks that hold their experts and brings
//! the outputs back, and gathers the columns that the other shards have computed.

use std::{mem, sync::Arc};

use baton_core::{Placement, Shard};
use baton_engine::{DeviceError, Exchange, ShardLink};
use baton_model::Columns;
use bytemuck::cast_slice;

/// For each of some experts, its rows of hidden size laid end to end.
pub(crate) type ExpertRows = Vec<Vec<f32>>;

#[derive(Default)]
pub(crate) struct Group {
    pub placement: Placement,
    /// From joining until leaving.
    pub exchange: Option<Arc<dyn Exchange>>,
    pub shards: ShardLink,
}

impl Group {
    /// Turns `rows` from this shard's part of the `columns` into all of them. Every shard calls this.
    pub fn all_gather(&self, columns: Columns, rows: &mut Vec<f32>) -> Result<(), DeviceError> {
        let shard = self.shards.shard;
        if shard.is_whole() {
            return Ok(());
        }
        let (parts, width) = (self.shards.all_gather(mem::take(rows))?, columns.part(shard).len());
        for start in (0..parts[0].len()).step_by(width) {
            for (other, part) in Shard::all(shard.count).zip(&parts) {
                rows.extend_from_slice(&part[start..][..columns.owned(other).len()]);
            }
        }
        Ok(())
    }

    /// Has the rows of every expert replaced by the `compute` of the rank that holds it, which is
    /// given the rows of all ranks for its share. Every rank calls this, with rows or without.
    pub fn at_experts(
        &self,
        rows: &mut ExpertRows,
        compute: impl FnOnce(&mut ExpertRows) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let placement = self.placement;
        if !placement.shares_experts() {
            return compute(rows);
        }
        let exchange = self.exchange.as_ref().ok_or_else(|| {
            DeviceError("this rank holds only some of the experts, and is in no group".into())
        })?;
        // All shards have the same rows, so the first speaks for them.
        let all_to_all = |messages| self.shards.broadcast(|| exchange.all_to_all(messages))?;
        let count = rows.len();
        let shares = || (0..placement.size).map(|rank| placement.experts_of(rank, count));

        let requests = all_to_all(shares().map(|share| pack(&rows[share])).collect())?;
        let mut gathered = vec![Vec::new(); placement.experts(count).len()];
        let mut lengths = Vec::new();
        for (rank, request) in requests.into_iter().enumerate() {
            let groups = unpack(&request, gathered.len()).ok_or_else(|| out_of_step(rank))?;
            lengths.push(groups.iter().map(Vec::len).collect::<Vec<_>>());
            gathered.iter_mut().zip(groups).for_each(|(all, theirs)| all.extend(theirs));
        }

        compute(&mut gathered)?;

        let mut rest: Vec<_> = gathered.iter().map(Vec::as_slice).collect();
        let reply = |lengths: Vec<usize>| {
            let parts = rest.iter_mut().zip(lengths).map(|(rest, len)| rest.split_off(..len));
            pack(&parts.collect::<Option<Vec<_>>>().expect("every row has its output"))
        };
        let replies = all_to_all(lengths.into_iter().map(reply).collect())?;
        for (rank, (reply, share)) in replies.into_iter().zip(shares()).enumerate() {
            let asked = &mut rows[share];
            let mut outputs = unpack(&reply, asked.len())
                .filter(|outputs| outputs.iter().map(Vec::len).eq(asked.iter().map(Vec::len)))
                .ok_or_else(|| out_of_step(rank))?;
            asked.swap_with_slice(&mut outputs);
        }
        Ok(())
    }
}

/// Each group as its length in bytes, in eight bytes, and then its values.
fn pack(groups: &[impl AsRef<[f32]>]) -> Vec<u8> {
    let mut message = Vec::new();
    for group in groups {
        let bytes: &[u8] = cast_slice(group.as_ref());
        message.extend((bytes.len() as u64).to_le_bytes());
        message.extend(bytes);
    }
    message
}

/// `None` unless the message is exactly `count` groups.
fn unpack(mut message: &[u8], count: usize) -> Option<ExpertRows> {
    let next = |_| {
        let len = u64::from_le_bytes(message.split_off(..size_of::<u64>())?.try_into().ok()?);
        let (values, rest) = message.split_off(..usize::try_from(len).ok()?)?.as_chunks();
        rest.is_empty().then(|| values.iter().map(|&x| f32::from_le_bytes(x)).collect())
    };
    let groups = (0..count).map(next).collect::<Option<_>>()?;
    message.is_empty().then_some(groups)
}

fn out_of_step(rank: usize) -> DeviceError {
    DeviceError(format!("rank {rank} is out of step: it sent no rows for this layer's experts"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_message_of_the_expected_groups_is_read() {
        let groups = vec![vec![1.0, -2.5], vec![], vec![f32::MIN_POSITIVE]];
        let message = pack(&groups);
        assert_eq!(unpack(&message, 3), Some(groups));
        assert_eq!(unpack(&[], 0), Some(Vec::new()));
        assert_eq!(unpack(&message, 2), None);
        assert_eq!(unpack(&message, 4), None);
        assert!((0..message.len()).all(|len| unpack(&message[..len], 3).is_none()));
    }
}
