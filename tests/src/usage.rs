//! What a process has used, as Linux reports it.

use std::fs;
use std::time::Duration;

use rlimit::Resource;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// A line of `/proc/PID/status`.
pub fn status_field(pid: u32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().to_owned()
}

/// A size in `/proc/PID/status`, such as `VmHWM`, in bytes.
pub fn memory(pid: u32, name: &str) -> u64 {
    status_field(pid, name).strip_suffix(" kB").unwrap().parse::<u64>().unwrap() << 10
}

/// Makes the process fail if it takes `headroom_bytes` more than it has, or `seconds` of processor time.
pub fn cap(pid: u32, headroom_bytes: u64, seconds: u64) {
    let bytes = memory(pid, "VmData") + headroom_bytes;
    for (resource, limit) in [(Resource::DATA, bytes), (Resource::CPU, seconds)] {
        rlimit::prlimit(pid as _, resource, Some((limit, limit)), None).unwrap();
    }
}

/// Lowers `VmHWM` to what is resident now, and returns that.
pub fn reset_peak(pid: u32) -> u64 {
    fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
    memory(pid, "VmHWM")
}

/// Of all its threads, in user and kernel mode.
pub fn processor_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    TICK * ticks.map(|ticks| ticks.parse::<u32>().unwrap()).sum()
}
