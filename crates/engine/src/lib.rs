//! The step loop, and the contract between it and a device.
//! Invariant: nothing here knows which device runs the model.

mod executor;

pub use executor::{DeviceError, Executor, ExecutorConfig, ExecutorInfo, STEPS_IN_FLIGHT_MAX};
