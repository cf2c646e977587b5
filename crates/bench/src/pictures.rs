//! Images that no cache has seen.

use std::fmt;
use std::str::FromStr;

use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage};
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

const SIDE_MAX: u32 = 8000;
/// Squares of this many pixels make a file about as large as a photograph's. They do not line up
/// with JPEG's blocks of eight.
const SQUARE: u32 = 20;
const QUALITY: u8 = 85;

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageSize {
    pub width: u32,
    pub height: u32,
}

impl ImageSize {
    /// A JPEG file of squares in random colours.
    pub(crate) fn draw(self, rng: &mut ChaCha8Rng) -> Vec<u8> {
        let Self { width, height } = self;
        let (columns, rows) = (width.div_ceil(SQUARE), height.div_ceil(SQUARE));
        let colours = RgbImage::from_fn(columns, rows, |_, _| Rgb(rng.random()));
        let image = RgbImage::from_fn(width, height, |x, y| colours[(x / SQUARE, y / SQUARE)]);
        let mut file = Vec::new();
        let mut encoder = JpegEncoder::new_with_quality(&mut file, QUALITY);
        encoder.encode_image(&image).expect("its sides are within JPEG's limits");
        file
    }
}

impl FromStr for ImageSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let side = |text: &str| text.parse().ok().filter(|side| (1..=SIDE_MAX).contains(side));
        let size = |(width, height)| Some(Self { width: side(width)?, height: side(height)? });
        let size = text.split_once('x').and_then(size);
        size.ok_or_else(|| format!("expected a size such as 640x480, with sides up to {SIDE_MAX}"))
    }
}

impl fmt::Display for ImageSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} x {}", self.width, self.height)
    }
}
