//! A load generator for Baton and any OpenAI server, and its reports.
//! Invariant: what is sent depends on the seed alone, never on what a server answers.

mod counters;
mod driver;
mod html;
mod http;
mod level;
mod load;
mod named;
mod pictures;
mod prompts;
mod report;
mod tally;
mod targets;
mod timings;
mod workload;

pub use counters::{Counters, MetricsPage, Snapshot};
pub use driver::{Count, Plan, Schedule, measure, probe};
pub use level::{HEADINGS, Level, Rates};
pub use load::{CONVERSATIONS_MAX, Load, Loads};
pub use named::Named;
pub use pictures::ImageSize;
pub use prompts::Prompts;
pub use report::{Report, Run};
pub use tally::{Goal, Tally};
pub use targets::{Answer, Grpc, OpenAi, Served, Server, Target};
pub use timings::Timings;
pub use workload::{Batch, Format, Input, Length, Turn, Workload};
