//! What Baton's own parsers must do with any input.
//!
//! Each check draws its case from a string of bytes and panics if a property fails, so the seeded
//! tests and the targets in `fuzz/` share it.

mod draw;
mod hand_off;
mod kserve;
mod sessions;
mod text;
mod tool_calls;

use arbitrary::{Result, Unstructured};

/// The properties of one parser.
pub struct Check(fn(&mut Unstructured<'_>) -> Result<()>);

pub const TEXT: Check = Check(text::check);
pub const TOOL_CALLS: Check = Check(tool_calls::check);
pub const KSERVE: Check = Check(kserve::check);
pub const HAND_OFF: Check = Check(hand_off::check);
pub const SESSIONS: Check = Check(sessions::check);

impl Check {
    /// False if `bytes` make no case.
    pub fn run(&self, bytes: &[u8]) -> bool {
        self.0(&mut Unstructured::new(bytes)).is_ok()
    }
}
