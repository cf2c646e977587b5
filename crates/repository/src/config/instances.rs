//! Turns `instance_group` into devices.

use anyhow::{Context, Result, ensure};
use baton_proto::inference::ModelConfig;
use baton_proto::inference::model_instance_group::Kind;
use baton_pt2::{Device, DeviceKind};

/// Each is a process with a copy of the weights.
const INSTANCES_MAX: usize = 256;

/// The device of each instance. A group of no kind goes where the package was `compiled_for`.
/// It fills in the groups' defaults.
pub fn place(
    config: &mut ModelConfig,
    compiled_for: DeviceKind,
    gpu_count: impl Fn() -> Result<usize>,
) -> Result<Vec<Device>> {
    if config.instance_group.is_empty() {
        config.instance_group.push(Default::default());
    }
    let mut devices = Vec::new();
    for group in &mut config.instance_group {
        if group.kind() == Kind::Auto {
            let is_gpu = compiled_for == DeviceKind::Cuda || !group.gpus.is_empty();
            group.set_kind(if is_gpu { Kind::Gpu } else { Kind::Cpu });
        }
        let (kind, package) = (group.kind().as_str_name(), compiled_for.name());
        ensure!(
            (group.kind() == Kind::Gpu) == (compiled_for == DeviceKind::Cuda),
            "it was compiled for {package}, and its instance_group has {kind}"
        );
        let mut places = Vec::new();
        if group.kind() == Kind::Cpu {
            ensure!(group.gpus.is_empty(), "an instance_group has both KIND_CPU and gpus");
            places.push(Device::Cpu);
        } else if group.gpus.is_empty() {
            group.gpus = (0..gpu_count()? as i32).collect();
        }
        for &gpu in &group.gpus {
            places.push(Device::Cuda(gpu.try_into().context("an entry of gpus is negative")?));
        }
        if group.count == 0 {
            group.count = 1;
        }
        let count =
            usize::try_from(group.count).context("an instance_group's count is negative")?;
        let total = devices.len() + count * places.len();
        ensure!(total <= INSTANCES_MAX, "a model may have {INSTANCES_MAX} instances at most");
        devices.extend(places.repeat(count));
    }
    Ok(devices)
}
