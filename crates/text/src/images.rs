//! The images of a message, and what takes their place in a prompt.

use std::borrow::Cow;
use std::sync::Arc;

use crate::{ChatError, Message, Part};

/// An image in a message. It has a URL, a file, or both once the URL has been fetched.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    /// How many bytes of the message's text come before it.
    pub text_offset: usize,
    pub url: Option<String>,
    pub file: Option<Arc<[u8]>>,
}

/// A stretch of a message's text, or one of its images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment<'a> {
    Text(&'a str),
    Image,
}

/// What a model's processor makes of the images of one chat.
#[derive(Clone, Debug, Default)]
pub struct Placeholders {
    /// What the template writes for an image.
    pub marker: String,
    /// What replaces each marker, in order.
    pub expansions: Vec<String>,
}

impl Placeholders {
    /// Refuses a prompt that has not one marker for each image.
    pub(crate) fn check(&self, prompt: &str) -> Result<(), ChatError> {
        let images = self.expansions.len();
        match if images == 0 { 0 } else { prompt.matches(&self.marker).count() } {
            places if places == images => Ok(()),
            places => Err(ChatError::ImagesLost { images, places }),
        }
    }

    /// Markers beyond the last image stay as they are.
    pub(crate) fn expand<'a>(&self, prompt: &'a str) -> Cow<'a, str> {
        if self.expansions.is_empty() {
            return prompt.into();
        }
        let pieces = prompt.splitn(self.expansions.len() + 1, &self.marker);
        let before = [""].into_iter().chain(self.expansions.iter().map(String::as_str));
        before.zip(pieces).flat_map(|(expansion, text)| [expansion, text]).collect()
    }
}

impl Message {
    /// Adds a block of text, with the images whose offsets count from its start. It begins a new line
    /// if text would otherwise meet text.
    pub fn push_block(&mut self, text: String, images: Vec<Image>) {
        let added = text.len();
        let meets_image = images.first().is_some_and(|first| first.text_offset == 0)
            || self.images.last().is_some_and(|last| last.text_offset == self.parts.text_len());
        match meets_image {
            true => self.parts.push(Part::Text(text)),
            false => self.parts.push_block(Part::Text(text)),
        }
        let shift =
            |it: Image| Image { text_offset: self.parts.text_len() - added + it.text_offset, ..it };
        self.images.extend(images.into_iter().map(shift));
    }

    /// The message with `prefix` before its text and images. It loses any reasoning and calls.
    pub fn with_prefix(mut self, prefix: &str) -> Self {
        self.parts = Part::Text(format!("{prefix}{}", self.parts.text())).into();
        self.images.iter_mut().for_each(|image| image.text_offset += prefix.len());
        self
    }
}

/// `text` with `images` in their places. There is at least one segment, and only a lone one is empty.
pub(crate) fn segments<'a>(text: &'a str, images: &[Image]) -> Vec<Segment<'a>> {
    let (mut segments, mut done) = (Vec::new(), 0);
    for image in images {
        let at = text.floor_char_boundary(image.text_offset).max(done);
        segments.extend((at > done).then(|| Segment::Text(&text[done..at])));
        segments.push(Segment::Image);
        done = at;
    }
    if done < text.len() || segments.is_empty() {
        segments.push(Segment::Text(&text[done..]));
    }
    segments
}
