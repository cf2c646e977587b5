//! Finds out whether there is a GPU that Baton can use.

use std::path::Path;

use cudarc::driver::{self, DriverError, sys::CUresult};

use super::libraries::{CublasLt, Nvrtc};

/// CUDA 13.0, as `cuDriverGetVersion` spells it.
const DRIVER_VERSION_MIN: i32 = 13_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    /// There is no GPU, for this reason.
    Absent(String),
    Present {
        devices: usize,
    },
    /// There is a GPU, and this keeps it from being used.
    Unusable(String),
}

pub fn probe() -> Probe {
    let has_device_file = Path::new("/dev/nvidiactl").exists();
    // SAFETY: this only loads NVIDIA's library, whose initialisers have no preconditions.
    if !unsafe { driver::sys::is_culib_present() } {
        let why = "the NVIDIA driver's library (libcuda.so.1) was not found".to_owned();
        return if has_device_file { Probe::Unusable(why) } else { Probe::Absent(why) };
    }
    match driver::result::init().and_then(|()| driver::result::device::get_count()) {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            Probe::Absent("the NVIDIA driver shows no GPU".to_owned())
        }
        Ok(devices) => match missing_software() {
            Some(why) => Probe::Unusable(why),
            None => Probe::Present { devices: devices as usize },
        },
        Err(DriverError(code)) => {
            let why = format!("the NVIDIA driver did not start ({code:?})");
            if has_device_file { Probe::Unusable(why) } else { Probe::Absent(why) }
        }
    }
}

fn missing_software() -> Option<String> {
    let mut version = 0;
    // SAFETY: the driver is loaded, and `version` outlives the call.
    let _ = unsafe { driver::sys::cuDriverGetVersion(&mut version) };
    if version < DRIVER_VERSION_MIN {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Some(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}; install driver 580 or later for CUDA 13"
        ));
    }
    Nvrtc::get().and_then(|_| CublasLt::get()).err().map(|error| error.to_string())
}
