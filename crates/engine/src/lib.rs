//! The step loop, and the contract between it and a device.
//! Invariant: nothing here knows which device runs the model.

mod abort;
mod collective;
mod complete;
mod copier;
mod drafter;
mod engine;
mod executor;
mod images;
mod limits;
mod lockstep;
mod masks;
mod model_drafter;
mod page_store;
mod report;
mod shards;
mod speculation;
mod step_loop;
mod stepper;
mod weights;

pub use abort::{Abort, ProgressCounter};
pub use collective::{Collective, Exchange, HostCollective, JoinContext};
pub use complete::{Completion, EngineError};
pub use copier::Copier;
pub use drafter::{Drafter, DrafterInfo, Drafts};
pub use engine::{AdmitError, Engine, EngineConfig, EngineInfo};
pub use executor::{
    DeviceError, Executor, ExecutorConfig, ExecutorInfo, Reports, STEPS_IN_FLIGHT_MAX,
};
pub use images::{EncodingSignals, ImageEncoder};
pub use limits::PlanLimits;
pub use lockstep::{LockstepAction, WakePeers};
pub use model_drafter::{ModelDrafter, ModelDrafterConfig};
pub use page_store::{DevicePair, HostPage, HostPages, PageLayout, PageStore, Pairing, Side};
pub use report::{Launch, StepCounts, StepReport};
pub use shards::{ShardLink, ShardedExecutor};
pub use speculation::{
    DraftPolicy, Lookahead, LookaheadConfig, Ngram, Speculation, SpeculationStats, StepCost,
};
pub use step_loop::{
    Event, RECENT_LAUNCHES_MAX, STALL_LIMIT_DEFAULT, Status, StepLoop, SubmitError, Unavailable,
};
pub use weights::{Broadcasts, MemoryPart, NcclId, SleepLevel, StagedWeights, TrainerGroup};
