//! Image processors: the tokens that an image takes in a prompt, and the tiles that a tower reads.
//! Invariant: the tokens follow from an image's size alone, so a gateway never decodes one.

mod layout;
mod resize;

use std::sync::Arc;

use baton_core::{Image, ImageDigest, InvalidRequest, Tile, TokenId};
use serde::{Deserialize, Serialize};

pub use self::{layout::Layout, resize::Filter};

/// The settings of a checkpoint's processor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageProcessor {
    pub layout: Layout,
    pub filter: Filter,
    /// The side, in pixels, of the square that becomes one token.
    pub token_side: u32,
    /// The placeholder, whose embedding the tower replaces.
    pub token_id: TokenId,
    pub markers: Markers,
    /// A hash of the tower's weights and settings, which the model's fingerprint leaves out.
    pub tower: String,
}

/// The texts that stand for an image in a prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Markers {
    /// What the chat template writes.
    pub template: String,
    pub placeholder: String,
    /// This and the next go around the placeholders of the whole image.
    pub before: String,
    pub after: String,
}

fn refusal(problem: String) -> InvalidRequest {
    InvalidRequest { field: "image", problem }
}

impl ImageProcessor {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("the settings are numbers and strings")
    }

    pub fn from_json(json: &str) -> Result<Self, serde_json::Error> {
        serde_json::from_str(json)
    }

    /// What the chat template writes for one image.
    pub fn marker(&self) -> &str {
        &self.markers.template
    }

    /// How many placeholders an image of this size gets.
    pub fn num_tokens(&self, width: u32, height: u32) -> Result<u32, InvalidRequest> {
        let plan = self.layout.plan([width, height], self.token_side).map_err(refusal)?;
        Ok(self.tokens_in(plan.whole) * (1 + plan.grid[0] * plan.grid[1]))
    }

    /// The most placeholders of an image, in a layout that is made for a number of them.
    pub fn tokens_max(&self) -> Option<u32> {
        match self.layout {
            Layout::Fixed { side } => Some(self.tokens_in([side; 2])),
            Layout::Budget { tokens } => Some(tokens),
            Layout::Tiled { .. } | Layout::Native { .. } => None,
        }
    }

    /// The most placeholders of one tile.
    pub fn tile_tokens_max(&self) -> u32 {
        match self.layout {
            Layout::Fixed { side } | Layout::Tiled { tile: side, .. } => self.tokens_in([side; 2]),
            Layout::Budget { tokens } => tokens,
            Layout::Native { min_pixels, max_pixels } => {
                layout::native_tokens_max(self.token_side, min_pixels, max_pixels)
            }
        }
    }

    fn tokens_in(&self, [width, height]: [u32; 2]) -> u32 {
        (width / self.token_side) * (height / self.token_side)
    }

    /// The text that replaces an image's marker before the prompt is tokenized.
    pub fn expand(&self, width: u32, height: u32) -> Result<String, InvalidRequest> {
        let plan = self.layout.plan([width, height], self.token_side).map_err(refusal)?;
        let Markers { placeholder, before, after, .. } = &self.markers;
        let run = placeholder.repeat(self.tokens_in(plan.whole) as usize);
        let (mut text, [columns, rows]) = (String::new(), plan.grid);
        for row in 1..=rows {
            text.extend(
                (1..=columns).map(|column| format!("{after}<row_{row}_col_{column}>{run}")),
            );
            text.push_str(if row == rows { "\n\n" } else { "\n" });
        }
        Ok(text + before + &run + after)
    }

    /// An image that has no place in a prompt yet, and no tiles.
    pub fn image(&self, file: Arc<[u8]>, width: u32, height: u32) -> Image {
        let key = blake3::derive_key("baton image digest", self.to_json().as_bytes());
        let digest = ImageDigest(blake3::keyed_hash(&key, &file).into());
        Image { digest, file, width, height, span: 0..0, tiles: None }
    }

    /// Sets each image's span from the placeholders in `prompt`, which must be those of the images.
    pub fn place(&self, prompt: &[TokenId], images: &mut [Image]) -> Result<(), InvalidRequest> {
        if images.is_empty() {
            return Ok(());
        }
        let placeholders = (0..).zip(prompt).filter(|(_, token)| **token == self.token_id);
        let positions: Vec<u32> = placeholders.map(|(position, _)| position).collect();
        let counts = images.iter().map(|x| Ok(self.num_tokens(x.width, x.height)? as usize));
        let counts = counts.collect::<Result<Vec<_>, InvalidRequest>>()?;
        let (found, needed) = (positions.len(), counts.iter().sum::<usize>());
        let refuse = |problem| Err(InvalidRequest { field: "prompt", problem });
        if found != needed {
            return refuse(format!(
                "has {found} image placeholders, but its images need {needed}; keep {} out of the \
                 text",
                self.markers.placeholder
            ));
        }
        let mut rest = &positions[..];
        for (image, count) in images.iter_mut().zip(counts) {
            image.span = rest[0]..rest[count - 1] + 1;
            rest = &rest[count..];
            if image.span.len() != count && !matches!(self.layout, Layout::Tiled { .. }) {
                return refuse("has other tokens among the placeholders of one image".into());
            }
        }
        Ok(())
    }

    /// Resizes and cuts an image, given as rows of 8-bit RGB. The tiles are in the order of their
    /// placeholders.
    pub fn tiles(
        &self,
        width: u32,
        height: u32,
        rgb: &[u8],
    ) -> Result<Arc<[Tile]>, InvalidRequest> {
        let plan = self.layout.plan([width, height], self.token_side).map_err(refusal)?;
        if rgb.len() != width as usize * height as usize * 3 {
            return Err(refusal(format!(
                "does not have the {width}x{height} pixels that it claims"
            )));
        }
        let mut source = resize::Pixels { size: [width, height], rgb: rgb.into() };
        for size in plan.steps {
            source = source.resized(size, self.filter);
        }
        let [columns, rows] = plan.grid;
        let corners = (0..rows).flat_map(|row| (0..columns).map(move |column| [column, row]));
        let mut tiles: Vec<_> = corners.map(|corner| source.cell(corner, plan.whole)).collect();
        tiles.push(source.resized(plan.whole, self.filter).into());
        Ok(tiles.into())
    }
}
