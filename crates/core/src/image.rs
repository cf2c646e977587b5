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
    /// Set if an image's tokens all see each other, so that they must be computed in one step: the
    /// most tokens that an image has.
    pub bidirectional_tokens: Option<u32>,
}

/// What a tower makes of an image: a row for each placeholder, of a width that the executor knows.
#[derive(Clone, PartialEq)]
pub enum ImageFeatures {
    F32(Arc<Vec<f32>>),
    /// The bits of each value.
    Bf16(Arc<Vec<u16>>),
}

impl ImageFeatures {
    pub fn num_values(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.num_values() * if matches!(self, Self::F32(_)) { 4 } else { 2 }
    }
}

/// The images of a chunk's request. Its slot's later decodes go on from the same positions.
#[derive(Clone, Debug, PartialEq)]
pub struct RowImages {
    /// An index into the plan's rows.
    pub row: usize,
    /// All of them, since an image can shift the positions of what follows it.
    pub images: Vec<PlacedImage>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlacedImage {
    pub span: Range<u32>,
    /// The width of its last tile, in pixels.
    pub width: u32,
    /// How many of its placeholders precede the chunk, if the chunk has part of the span.
    pub fed: u32,
    /// Present if the chunk has part of the span.
    pub features: Option<ImageFeatures>,
}

/// The one of `spans` that a cut before `position` would split.
pub(crate) fn span_cut_at(spans: &[Range<u32>], position: u32) -> Option<&Range<u32>> {
    spans.iter().find(|span| span.start < position && position < span.end)
}

impl fmt::Debug for ImageFeatures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ImageFeatures({} values)", self.num_values())
    }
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
