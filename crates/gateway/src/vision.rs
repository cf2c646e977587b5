//! How a model's workers take images, and the placeholders that a chat's files become. Only headers
//! are read here: the worker decodes the files.

use std::fmt::Display;
use std::sync::Arc;

use baton_core::Image;
use baton_media::PIXELS_MAX;
use baton_proto::v1;
use baton_router::ImageProfile;
use baton_text::Placeholders;
use baton_vision::ImageProcessor;

use crate::Error;

/// Of all the images of one request.
const REQUEST_PIXELS_MAX: u64 = 16 * PIXELS_MAX;
const VERSION_DIGITS: usize = 16;

pub struct Vision {
    pub processor: ImageProcessor,
    pub profile: ImageProfile,
    /// A hash of the processor's settings, which name the tower's weights.
    pub version: String,
}

impl Vision {
    /// `None` for a processor that only a newer release knows.
    pub fn new(wire: v1::LinkImages) -> Option<Self> {
        let processor = ImageProcessor::from_json(&wire.processor)
            .inspect_err(|error| tracing::warn!(%error, "cannot use a worker's image processor"))
            .ok()?;
        let max_images = wire.max_images as usize;
        let version = blake3::hash(wire.processor.as_bytes()).to_hex()[..VERSION_DIGITS].to_owned();
        let profile = ImageProfile { processor: wire.processor, max_images };
        Some(Self { processor, profile, version })
    }

    /// The images of `files`, without their places. They may take `tokens_max` tokens together;
    /// beyond that, `too_long` makes the error from their count so far.
    pub fn read(
        &self,
        files: Vec<Arc<[u8]>>,
        tokens_max: u32,
        too_long: impl Fn(u64) -> Error,
    ) -> Result<(Vec<Image>, Placeholders), Error> {
        let (mut images, mut expansions) = (Vec::new(), Vec::new());
        let (mut pixels, mut tokens) = (0, 0);
        for (index, file) in files.into_iter().enumerate() {
            let size = baton_media::inspect(&file).map_err(|error| refusal(index, error))?;
            let (width, height) = (size.width, size.height);
            let unfit = |invalid: baton_core::InvalidRequest| refusal(index, invalid.problem);
            pixels += size.pixels();
            tokens += u64::from(self.processor.num_tokens(width, height).map_err(unfit)?);
            if pixels > REQUEST_PIXELS_MAX {
                return Err(too_many(format_args!("{REQUEST_PIXELS_MAX} pixels")));
            }
            if tokens > tokens_max.into() {
                return Err(too_long(tokens));
            }
            expansions.push(self.processor.expand(width, height).map_err(unfit)?);
            images.push(self.processor.image(file, width, height));
        }
        Ok((images, Placeholders { marker: self.processor.marker().to_owned(), expansions }))
    }
}

pub(crate) fn too_many(limit: impl Display) -> Error {
    let message = format!(
        "the conversation's images exceed the limit of {limit}; send fewer or smaller ones"
    );
    Error::invalid("messages", message)
}

pub(crate) fn refusal(index: usize, problem: impl Display) -> Error {
    Error::invalid("messages", format!("image {} of the conversation {problem}", index + 1))
}
