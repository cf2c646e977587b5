//! LLVM's OpenMP, which some builds of torch use, registers each process in a file that only a clean
//! exit removes. A later process with the same id may abort when it finds that file.

use std::fs;

use rustix::process::{Pid, getuid};

/// For a process that has not loaded libtorch yet, or has ended.
pub fn remove_registration(pid: Pid) {
    let (pid, user) = (pid.as_raw_pid(), getuid().as_raw());
    fs::remove_file(format!("/dev/shm/__KMP_REGISTERED_LIB_{pid}_{user}")).ok();
}
