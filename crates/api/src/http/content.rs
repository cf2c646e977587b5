//! Content as OpenAI's APIs take it: a string, or a list of parts.

use baton_text::Image;
use serde::Deserialize;

use crate::images;
use crate::openai::error::{ApiError, required};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a type")]
pub(super) enum WireContent {
    One(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
pub(super) struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<ImageUrl>,
}

/// Chat completions have the object, and responses the string.
#[derive(Deserialize)]
#[serde(untagged)]
enum ImageUrl {
    Plain(String),
    Object { url: Option<String> },
}

pub(super) enum Block {
    Text(String),
    Image { url: String, image: Image },
}

impl WireContent {
    /// `param` is the field that holds it.
    pub fn read(self, param: &str, takes_images: bool) -> Result<Vec<Block>, ApiError> {
        match self {
            Self::One(text) => Ok(vec![Block::Text(text)]),
            Self::Parts(parts) => {
                let read =
                    |(at, part): (_, Part)| part.read(&format!("{param}[{at}]"), takes_images);
                parts.into_iter().enumerate().map(read).collect()
            }
        }
    }
}

impl Part {
    fn read(self, param: &str, takes_images: bool) -> Result<Block, ApiError> {
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                required(self.text, param, "text").map(Block::Text)
            }
            "refusal" => required(self.refusal, param, "refusal").map(Block::Text),
            "image_url" | "input_image" if takes_images => {
                let url = match required(self.image_url, param, "image_url")? {
                    ImageUrl::Plain(url) => url,
                    ImageUrl::Object { url } => required(url, param, "image_url.url")?,
                };
                Block::image(url, &format!("{param}.image_url"))
            }
            kind => {
                let supported = if takes_images { "text and images are" } else { "text is" };
                let message =
                    format!("{param} has the type {kind:?}, but only {supported} supported there");
                Err(ApiError::unsupported(param, message))
            }
        }
    }
}

impl Block {
    pub fn image(url: String, param: &str) -> Result<Self, ApiError> {
        let image = images::from_url(&url);
        let image = image.map_err(|error| ApiError::invalid(param, format!("{param} {error}")))?;
        Ok(Self::Image { url, image })
    }
}

/// The text of `blocks`, with a line break between two that follow each other, and their images.
pub(super) fn join(blocks: Vec<Block>) -> (String, Vec<Image>) {
    let (mut joined, mut images, mut follows_text) = (String::new(), Vec::new(), false);
    for block in blocks {
        match block {
            Block::Text(text) => {
                joined.extend([if follows_text { "\n" } else { "" }, &text]);
                follows_text = true;
            }
            Block::Image { image, .. } => {
                images.push(Image { text_offset: joined.len(), ..image });
                follows_text = false;
            }
        }
    }
    (joined, images)
}
