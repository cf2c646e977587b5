//! From flags to the ranks of a data-parallel group.

use anyhow::{Context, Result, ensure};
use baton_core::{Placement, RANKS_MAX};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};

#[derive(Debug, Args)]
#[command(next_help_heading = "Data parallelism")]
pub struct GroupArgs {
    /// The number of ranks in the group; each has its own device, and all step together
    #[arg(long, default_value_t = 1, value_name = "COUNT")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(RANKS_MAX)))]
    pub data_parallel_size: u32,

    /// Give each rank only its share of a mixture-of-experts model's experts
    #[arg(long)]
    pub enable_expert_parallel: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Data parallelism")]
pub struct RankArgs {
    #[command(flatten)]
    pub group: GroupArgs,

    /// Which rank this worker is, from 0
    #[arg(long, value_name = "RANK")]
    pub data_parallel_rank: Option<u32>,

    /// The name of this worker's group, if the cluster has several
    #[arg(long, default_value = "default", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub data_parallel_group: String,
}

impl GroupArgs {
    /// Of every rank.
    pub fn placements(&self) -> Vec<Placement> {
        let (size, expert_parallel) = (self.data_parallel_size, self.enable_expert_parallel);
        (0..size).map(|rank| Placement { rank, size, expert_parallel }).collect()
    }
}

impl RankArgs {
    pub fn placement(&self) -> Result<Placement> {
        let size = self.group.data_parallel_size;
        let rank = self.data_parallel_rank.or((size == 1).then_some(0)).with_context(|| {
            format!(
                "--data-parallel-size is {size}; say with --data-parallel-rank which one this is"
            )
        })?;
        ensure!(
            rank < size,
            "--data-parallel-rank is {rank}, but ranks are numbered from 0 and \
             --data-parallel-size is {size}"
        );
        Ok(self.group.placements()[rank as usize])
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::{Cli, Command};

    /// `want` is the rank and the size, or a part of the error.
    #[track_caller]
    fn check(flags: &str, want: Result<(u32, u32), &str>) {
        let line = format!("baton worker model --etcd-endpoints etcd:2379 {flags}");
        let placement = || {
            let Command::Worker(args) = Cli::try_parse_from(line.split_whitespace())?.command
            else {
                unreachable!()
            };
            args.rank.placement()
        };
        match (placement(), want) {
            (Ok(got), Ok(want)) => assert_eq!((got.rank, got.size), want),
            (Err(got), Err(want)) => assert!(got.to_string().contains(want), "{got}"),
            (got, want) => panic!("got {got:?}, want {want:?}"),
        }
    }

    #[test]
    fn a_rank_must_be_one_of_its_group() {
        check("", Ok((0, 1)));
        check("--data-parallel-size 3 --data-parallel-rank 2", Ok((2, 3)));
        check("--data-parallel-size 3 --data-parallel-rank 3", Err("numbered from 0"));
        check("--data-parallel-rank 1", Err("--data-parallel-size is 1"));
        check("--data-parallel-size 2", Err("say with --data-parallel-rank"));
        check("--data-parallel-size 0", Err("1..=64"));
        check("--data-parallel-size 65", Err("1..=64"));
        check("--data-parallel-group=", Err("--data-parallel-group"));
    }
}
