//! What a process holds while it has nothing to do.

use std::time::Duration;
use std::{fmt, fs};

use baton_tests::usage::memory;

/// A server learns of a closed connection a little after its client.
const SETTLE: Duration = Duration::from_millis(250);
const SETTLINGS_MAX: usize = 120;
/// A file that is read now and then, or a connection that is being replaced.
const FILES_SLACK: usize = 2;

#[derive(Clone, Copy)]
pub struct Usage {
    /// Resident, less mapped files, which the kernel pages in and out as it likes.
    bytes: u64,
    files: usize,
}

impl Usage {
    /// Once their numbers of open files have stopped changing, and have had time to fall back to
    /// those of `warm`.
    pub async fn at_rest<const N: usize>(
        processes: [u32; N],
        warm: Option<&[Self; N]>,
    ) -> [Self; N] {
        let mut usage = processes.map(Self::of);
        for _ in 0..SETTLINGS_MAX {
            tokio::time::sleep(SETTLE).await;
            let before = std::mem::replace(&mut usage, processes.map(Self::of));
            let mut pairs = usage.iter().zip(warm.into_iter().flatten());
            let is_back = pairs.all(|(now, warm)| now.files <= warm.files + FILES_SLACK);
            if is_back && before.map(|usage| usage.files) == usage.map(|usage| usage.files) {
                break;
            }
        }
        usage
    }

    fn of(process: u32) -> Self {
        let files = fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
        Self { bytes: memory(process, "RssAnon"), files }
    }

    pub fn is_flat_since(self, warm: Self, slack_bytes: u64) -> bool {
        self.bytes <= warm.bytes + warm.bytes / 20 + slack_bytes
            && self.files <= warm.files + FILES_SLACK
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.1} MiB, {} files", self.bytes as f64 / f64::from(1 << 20), self.files)
    }
}
