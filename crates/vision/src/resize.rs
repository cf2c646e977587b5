//! Resizing and cutting, on 8-bit RGB.

use std::borrow::Cow;

use baton_core::Tile;
use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

pub(crate) struct Pixels<'a> {
    pub size: [u32; 2],
    pub rgb: Cow<'a, [u8]>,
}

impl Pixels<'_> {
    /// Each pass rounds to 8 bits, so the width goes first, as in Pillow and PyTorch. Only where
    /// that would stretch a very tall image to more pixels than either end has, the height does.
    pub fn resized(self, size: [u32; 2], filter: Filter) -> Self {
        const BETWEEN_PIXELS_MAX: u64 = 1 << 25;
        let grows = size[0] > self.size[0] && size[1] < self.size[1];
        let is_huge = u64::from(size[0]) * u64::from(self.size[1]) > BETWEEN_PIXELS_MAX;
        let between =
            if grows && is_huge { [self.size[0], size[1]] } else { [size[0], self.size[1]] };
        self.pass(between, filter).pass(size, filter)
    }

    fn pass(self, size: [u32; 2], filter: Filter) -> Self {
        if size == self.size {
            return self;
        }
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let mut rgb = vec![0; size[0] as usize * size[1] as usize * 3];
        let from = TypedImageRef::<U8x3>::from_buffer(self.size[0], self.size[1], &self.rgb);
        let from = from.expect("the buffer has its size");
        let to = TypedImage::<U8x3>::from_buffer(size[0], size[1], &mut rgb);
        let mut to = to.expect("the buffer has its size");
        Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
        Self { size, rgb: rgb.into() }
    }

    /// One cell of a grid whose cells have the given size.
    pub fn cell(&self, [column, row]: [u32; 2], [width, height]: [u32; 2]) -> Tile {
        let lines = self.rgb.chunks_exact(self.size[0] as usize * 3);
        let lines = lines.skip((row * height) as usize).take(height as usize);
        let bytes = width as usize * 3;
        let parts: Vec<_> = lines.map(|line| &line[column as usize * bytes..][..bytes]).collect();
        Tile { width, height, rgb: parts.concat() }
    }
}

impl From<Pixels<'_>> for Tile {
    fn from(Pixels { size: [width, height], rgb }: Pixels) -> Self {
        Self { width, height, rgb: rgb.into_owned() }
    }
}
