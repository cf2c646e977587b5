//! Host memory for one tensor, which is quick to fill and goes back to the system with it.

use std::io;

use memmap2::MmapMut;

const MAPPED_BYTES_MIN: usize = 1 << 20;

pub(super) enum Memory {
    Small(Vec<u8>),
    Mapped(MmapMut),
}

impl Memory {
    pub fn new(bytes: usize) -> io::Result<Self> {
        if bytes < MAPPED_BYTES_MIN {
            return Ok(Self::Small(vec![0; bytes]));
        }
        let memory = MmapMut::map_anon(bytes)?;
        // Only a hint. Small pages take several times as long to fault in.
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        Ok(Self::Mapped(memory))
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}
