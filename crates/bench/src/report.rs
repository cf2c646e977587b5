//! Results as they are stored, and how those of several machines or servers go together.

use std::mem::discriminant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Goal, Level, Workload};

const VERSION: u32 = 1;

/// One sweep of one server or cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub label: String,
    pub model: String,
    pub api: String,
    /// One for each load machine.
    pub seeds: Vec<u64>,
    pub workload: Workload,
    pub goal: Goal,
    pub levels: Vec<Level>,
}

impl Run {
    fn add(&mut self, other: Self) -> Result<()> {
        ensure!(
            !other.seeds.iter().any(|seed| self.seeds.contains(seed)),
            "they have the same seed, and so the same prompts"
        );
        ensure!(
            (&self.model, &self.api, &self.workload, self.goal)
                == (&other.model, &other.api, &other.workload, other.goal),
            "they differ in model, API, workload or goal"
        );
        ensure!(self.levels.len() == other.levels.len(), "they differ in their number of levels");
        self.seeds.extend(other.seeds);
        self.levels.iter_mut().zip(&other.levels).try_for_each(|(level, other)| level.add(other))
    }
}

/// Runs with different labels, side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    version: u32,
    pub runs: Vec<Run>,
}

impl Report {
    pub fn new(runs: Vec<Run>) -> Self {
        Self { version: VERSION, runs }
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        const FOREIGN: &str = "it was not written by `baton bench --json`";
        let Head { version } = serde_json::from_slice(json).context(FOREIGN)?;
        ensure!(version == VERSION, "its format is version {version}, and this reads {VERSION}");
        let report: Self = serde_json::from_slice(json).context(FOREIGN)?;
        let is_sound = |level: &Level| level.seconds > 0.0 && level.load.amount() > 0.0;
        ensure!(report.levels().all(is_sound), "it has a level with no load or no duration");
        Ok(report)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("every key is a string") + "\n"
    }

    /// Runs with one label are taken for machines that loaded one cluster together, and are added
    /// up level by level.
    pub fn merge(mut self, other: Self) -> Result<Self> {
        for run in other.runs {
            let Some(known) = self.runs.iter_mut().find(|known| known.label == run.label) else {
                self.runs.push(run);
                continue;
            };
            known.add(run).with_context(|| {
                format!("two runs labelled {:?} do not add up (to compare runs, give each its own --label)", known.label)
            })?;
        }
        let kinds: Vec<_> = self.levels().map(|level| discriminant(&level.load)).collect();
        ensure!(
            kinds.iter().all(|kind| *kind == kinds[0]),
            "a closed loop and an open one cannot share a report"
        );
        Ok(self)
    }

    pub fn levels(&self) -> impl Iterator<Item = &Level> {
        self.runs.iter().flat_map(|run| &run.levels)
    }
}
