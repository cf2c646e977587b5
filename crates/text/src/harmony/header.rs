//! The header of a message that the model writes: its role, recipient, channel and content type.

use super::{ASSISTANT, Channel, JSON, Marker};
use crate::TOOL_NAME_BYTES_MAX;
use crate::tools::is_name_character;

const RECIPIENT: &str = "to=";
/// Text that is held back in case it is a field. The longest is the name of a tool.
const HELD_BYTES_MAX: usize = 2 * TOOL_NAME_BYTES_MAX;

/// Takes the fields in any order, and any of them twice, since gpt-oss does not keep to one form.
#[derive(Default)]
pub(super) struct Header {
    pub channel: Option<Channel>,
    pub recipient: Option<String>,
    /// It decides which field may come next. `None` after the role.
    latest_marker: Option<Marker>,
    /// What follows the last field. It is the start of the content if `<|message|>` never comes.
    held: String,
}

impl Header {
    pub fn after(marker: Marker) -> Self {
        Self { latest_marker: Some(marker), ..Self::default() }
    }

    /// Takes more text, and says whether all of it can still be a header.
    pub fn push(&mut self, text: &str) -> bool {
        self.held += text;
        while self.take_field(false) {}
        let word = self.held.trim();
        let may_be_type = self.has_begun() && !word.contains(char::is_whitespace);
        self.held.len() <= HELD_BYTES_MAX && (may_be_type || self.holds_start_of_field())
    }

    /// Takes a marker that belongs in a header, unless content has come in place of one.
    pub fn mark(&mut self, marker: Marker) -> bool {
        self.end_field();
        // A word before the marker was a content type, or a channel that is not known.
        let is_header = self.has_begun() || self.held.trim().is_empty();
        if is_header {
            self.held.clear();
            self.channel.take_if(|_| marker == Marker::Channel);
            self.latest_marker = Some(marker);
        }
        is_header
    }

    /// Nothing more will follow the text that it has.
    pub fn end_field(&mut self) {
        while self.take_field(true) {}
    }

    /// Whether the text that is held is all blank, or may become a field.
    pub fn holds_start_of_field(&self) -> bool {
        let word = self.held.trim_start();
        let fields: &[_] = match self.latest_marker {
            Some(Marker::Channel) => &Channel::ALL.map(Channel::name),
            Some(marker) if marker.is_boundary() => &[ASSISTANT],
            _ => &[],
        };
        let content_type = self.has_begun().then_some(&JSON);
        word.starts_with(RECIPIENT)
            || fields.iter().chain(content_type).chain([&RECIPIENT]).any(|it| it.starts_with(word))
    }

    /// The text that has turned out to be no part of the header.
    pub fn content(&self) -> &str {
        if self.has_begun() { self.held.trim_start() } else { &self.held }
    }

    /// Whether it has more than a role, so that the model does mean to write a header.
    fn has_begun(&self) -> bool {
        self.recipient.is_some()
            || matches!(self.latest_marker, Some(Marker::Channel | Marker::Constrain))
    }

    /// Reads the field that the held text starts with, and says whether there is one.
    fn take_field(&mut self, is_complete: bool) -> bool {
        let text = self.held.trim_start();
        let channel = Channel::ALL.into_iter().find(|it| text.starts_with(it.name()));
        let rest = match (self.latest_marker, channel, text.strip_prefix(RECIPIENT)) {
            (_, _, Some(name)) => {
                let end = name.find(|it| !is_name_character(it));
                let Some(end) = end.or(is_complete.then_some(name.len())) else { return false };
                self.recipient = Some(name[..end].to_owned());
                Some(&name[end..])
            }
            (Some(Marker::Channel), Some(channel), _) if self.channel.is_none() => {
                self.channel = Some(channel);
                text.strip_prefix(channel.name())
            }
            (Some(Marker::Constrain), ..) => text.strip_prefix(JSON),
            _ if self.recipient.is_some() => text.strip_prefix(JSON),
            (Some(Marker::Channel), ..) => text.strip_prefix(JSON).filter(|it| it.starts_with(' ')),
            (Some(marker), ..) if marker.is_boundary() && text.starts_with(ASSISTANT) => {
                self.latest_marker = None;
                text.strip_prefix(ASSISTANT)
            }
            _ => None,
        };
        rest.map(str::to_owned).map(|rest| self.held = rest).is_some()
    }
}
