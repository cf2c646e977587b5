//! PNG, JPEG, WebP and GIF files as a viewer shows them on a white page.

use std::io::Cursor;
use std::panic;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use crate::{FILE_BYTES_MAX, PIXELS_MAX, jpeg};

/// What a decoder may allocate for itself. A GIF's frame takes four bytes a pixel.
const DECODER_BYTES_MAX: u64 = 4 * PIXELS_MAX + (16 << 20);

/// In pixels, after the rotation that the file asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    pub fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }
}

/// Rows from the top, with a byte each for red, green and blue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rgb {
    pub size: Size,
    pub bytes: Vec<u8>,
}

/// Why a file gives no pixels. Each message follows the words that say which image it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("has {0} bytes, but the limit is {FILE_BYTES_MAX}; compress it or scale it down")]
    TooManyBytes(usize),
    #[error(
        "has {} x {} pixels, but the limit is {PIXELS_MAX} in all; scale it down",
        .0.width, .0.height
    )]
    TooManyPixels(Size),
    #[error("is not a PNG, JPEG, WebP or GIF file; convert it to one of these")]
    UnknownFormat,
    #[error("cannot be decoded ({0}); save it again")]
    Corrupt(String),
}

impl From<image::ImageError> for ImageError {
    fn from(error: image::ImageError) -> Self {
        Self::Corrupt(error.to_string())
    }
}

/// The size that [`decode`] will give, from the header alone. It checks every limit.
pub fn inspect(file: &[u8]) -> Result<Size, ImageError> {
    guarded(|| Ok(open(file)?.2))
}

/// Of an animation, the first frame. Colour profiles are ignored, as in transformers.
pub fn decode(file: &[u8]) -> Result<Rgb, ImageError> {
    guarded(|| {
        let (decoder, orientation, size) = open(file)?;
        let mut image = on_white(DynamicImage::from_decoder(decoder)?);
        image.apply_orientation(orientation);
        Ok(Rgb { size, bytes: image.into_rgb8().into_raw() })
    })
}

/// A file that makes a decoder panic is refused like any other that it cannot read.
fn guarded<T>(
    read: impl FnOnce() -> Result<T, ImageError> + panic::UnwindSafe,
) -> Result<T, ImageError> {
    panic::catch_unwind(read)
        .unwrap_or_else(|_| Err(ImageError::Corrupt("the decoder failed".into())))
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation, Size), ImageError> {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    if file.len() > FILE_BYTES_MAX {
        return Err(ImageError::TooManyBytes(file.len()));
    }
    let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(file) else {
        return Err(ImageError::UnknownFormat);
    };
    if format == Jpeg && !jpeg::has_end(file) {
        return Err(ImageError::Corrupt("the JPEG file is cut off".into()));
    }
    let mut limits = Limits::default();
    limits.max_alloc = Some(DECODER_BYTES_MAX);
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    // Viewers show an image whose metadata is damaged.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let size = turned(decoder.dimensions(), orientation);
    match size.pixels() {
        0 => Err(ImageError::Corrupt("it has no pixels".into())),
        1..=PIXELS_MAX => Ok((decoder, orientation, size)),
        _ => Err(ImageError::TooManyPixels(size)),
    }
}

fn turned((width, height): (u32, u32), orientation: Orientation) -> Size {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
            Size { width: height, height: width }
        }
        _ => Size { width, height },
    }
}

/// Dropping the alpha channel would make black text on a transparent ground all black.
fn on_white(image: DynamicImage) -> DynamicImage {
    if !image.color().has_alpha() {
        return image;
    }
    let mut image = image.into_rgba8();
    for pixel in image.chunks_exact_mut(4) {
        let alpha = u32::from(pixel[3]);
        for value in &mut pixel[..3] {
            *value = ((u32::from(*value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        }
    }
    image.into()
}
