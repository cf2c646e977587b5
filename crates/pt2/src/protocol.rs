//! What a server and its child tell each other.
//!
//! The child's standard input is a socket, which carries one line of JSON for each message. Its
//! standard output is a file in memory, which both map, and which holds the tensors.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{DataType, Device};

/// While the child runs the batch in one lane, the server empties and fills the other.
pub const LANES: usize = 2;
/// For the inputs and outputs of one batch. Only pages that have been used take memory.
pub const LANE_BYTES: usize = 16 << 30;
/// As torch aligns its own tensors.
const ALIGNMENT: usize = 64;

/// The first message. Its answer is a `Result<Loaded, String>`.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub libtorch: PathBuf,
    pub library: PathBuf,
    pub weights: Option<PathBuf>,
    pub kernels: PathBuf,
    pub device: Device,
}

#[derive(Serialize, Deserialize)]
pub struct Loaded {
    pub input_spec: String,
    pub output_spec: String,
    pub input_count: usize,
    pub output_count: usize,
}

/// Every later message. Its answer is a `Result<Vec<Placed>, String>`.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub lane: usize,
    pub inputs: Vec<Placed>,
    /// The positions of the outputs that are wanted.
    pub outputs: Vec<usize>,
}

/// A tensor in a lane.
#[derive(Serialize, Deserialize)]
pub struct Placed {
    pub datatype: DataType,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

impl Placed {
    /// Finds room after the tensor `previous`.
    pub fn after(previous: Option<&Self>, datatype: DataType, shape: Vec<usize>) -> Result<Self> {
        let start = previous.map_or(0, |it| it.bytes.end).next_multiple_of(ALIGNMENT);
        let bytes = datatype.tensor_bytes(&shape).filter(|&bytes| bytes <= LANE_BYTES - start);
        let too_large = || format!("the batch's tensors exceed {} GiB", LANE_BYTES >> 30);
        Ok(Self { datatype, shape, bytes: start..start + bytes.with_context(too_large)? })
    }
}

pub fn map_lane(memory: &File, lane: usize) -> io::Result<MmapMut> {
    // SAFETY: the file has no name and never shrinks. A lane is the child's from a `Run` until its
    // answer, and otherwise the server's, which uses the bytes as plain data.
    unsafe { MmapOptions::new().offset((lane * LANE_BYTES) as u64).len(LANE_BYTES).map_mut(memory) }
}

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// Fails if the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
