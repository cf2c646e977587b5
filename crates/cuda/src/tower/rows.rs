//! Scratch memory that a tower's parts share, and copies between rows.

use crate::{
    error::Result,
    runtime::{Address, Kernel, Launch, Loader, Source, Stream, kernels::copy_rows},
};

/// The patches' residual stream.
pub const STATES: &str = "states";
/// These hold nothing from one block to the next, so all parts of a tower use them in turn. The
/// encoder's blocks have the same names for theirs, and their widest rows in the first.
pub const SPARE: [&str; 3] = ["encoder inner", "encoder update", "encoder attended"];

/// Sizes are the number of rows and their width.
pub struct RowCopier(Kernel);

impl RowCopier {
    pub fn new(loader: &Loader) -> Self {
        Self(loader.overlapping(Source::new(copy_rows::FILE)))
    }

    /// To rows that are `stride` apart.
    pub fn spread(
        &self,
        stream: &Stream,
        sizes: [usize; 2],
        x: Address,
        out: Address,
        stride: usize,
    ) -> Result<()> {
        self.launch(stream, sizes, [x, out], stride, [f32::NEG_INFINITY, f32::INFINITY])
    }

    /// Returns where the rows are: still at `x` if the `bounds` keep out no number, and otherwise at `out`,
    /// which may be the same.
    pub fn clamp(
        &self,
        stream: &Stream,
        sizes: [usize; 2],
        x: Address,
        out: Address,
        bounds: [f32; 2],
    ) -> Result<Address> {
        if bounds[0] <= f32::MIN && f32::MAX <= bounds[1] {
            return Ok(x);
        }
        self.launch(stream, sizes, [x, out], sizes[1], bounds).map(|()| out)
    }

    fn launch(
        &self,
        stream: &Stream,
        [rows, width]: [usize; 2],
        [x, out]: [Address; 2],
        stride: usize,
        [least, most]: [f32; 2],
    ) -> Result<()> {
        let launch = Launch::covering(rows * width / 8, 256);
        let [rows, width, stride] = [rows, width, stride].map(|size| size as u32);
        self.0.launch(stream, launch, &copy_rows::Args { x, out, rows, width, stride, least, most })
    }
}
