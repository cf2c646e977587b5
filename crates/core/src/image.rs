//! The images of a prompt, each of which stands in for a run of placeholder tokens.

use std::{fmt, ops::Range, sync::Arc};

/// Names an image's file together with the processor and the tower that read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageDigest(pub [u8; 32]);

#[derive(Clone, PartialEq)]
pub struct Image {
    pub digest: ImageDigest,
    /// As the client sent it.
    pub file: Arc<[u8]>,
    /// This and the height are those of the upright image.
    pub width: u32,
    pub height: u32,
    /// The positions from its first placeholder to its last. Text may lie between its tiles.
    pub span: Range<u32>,
    /// What the tower reads. Only a worker has them.
    pub tiles: Option<Arc<[Tile]>>,
}

/// A resized image or a part of one, which a tower encodes on its own.
#[derive(Clone, PartialEq, Eq)]
pub struct Tile {
    pub width: u32,
    pub height: u32,
    /// Row by row, three bytes for each pixel.
    pub rgb: Vec<u8>,
}

/// How a model that takes images has to be scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSupport {
    /// Whether an image's tokens all see each other, so that they must be computed in one step.
    pub bidirectional: bool,
}

/// Pixels stay out of logs.
impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Image({}x{} at {:?})", self.width, self.height, self.span)
    }
}

impl fmt::Debug for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Tile({}x{})", self.width, self.height)
    }
}
