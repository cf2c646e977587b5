//! DeepSeek's and Kimi's calls: a header that names the tool, and then its arguments as JSON.

use super::transcoder::Transcoder;
use super::{Draft, SPACE_BYTES_MAX, Step};
use crate::TOOL_NAME_BYTES_MAX;
use crate::markup::{FENCE, Section};

/// Room for a name, its markers and some space.
const HEADER_BYTES_MAX: usize = TOOL_NAME_BYTES_MAX + 2 * SPACE_BYTES_MAX;

/// Reads what follows [`Section::call`].
pub(super) struct HeadedCall {
    section: &'static Section,
    header: String,
    arguments: Transcoder,
}

impl HeadedCall {
    pub fn new(section: &'static Section) -> Self {
        Self { section, header: String::new(), arguments: Transcoder::default() }
    }

    pub fn push(&mut self, character: char, draft: &mut Draft) -> Step {
        if draft.name.is_none() && character == '{' {
            draft.name = self.name(&self.header);
        } else if draft.name.is_none() && self.header.len() < HEADER_BYTES_MAX {
            self.header.push(character);
            let Some(header) = self.header.strip_suffix(self.section.call_end) else {
                return Step::More;
            };
            draft.name = self.name(header);
            draft.arguments.push_str("{}");
            return Step::Complete;
        }
        match draft.name {
            Some(_) => draft.transcode(&mut self.arguments, character),
            None => Step::Stray(character.into()),
        }
    }

    pub fn flush(&mut self, draft: &mut Draft) {
        self.arguments.flush(&mut draft.arguments);
    }

    /// DeepSeek V3 has the kind of tool before the separator, and then the name and a code fence.
    /// V3.1 has the name before it, and Kimi the call's id.
    fn name(&self, header: &str) -> Option<String> {
        let (before, after) = header.split_once(self.section.separator)?;
        let (before, after) = (before.trim(), after.split(FENCE).next()?.trim());
        let name = match after {
            "" if self.section.has_ids => {
                let id = before.strip_prefix("functions.").unwrap_or(before);
                let numbered = id.rsplit_once(':').filter(|(_, it)| it.parse::<u32>().is_ok());
                numbered.map_or(id, |(name, _)| name)
            }
            "" => before,
            _ if before == "function" => after,
            _ => return None,
        };
        Some(name.to_owned())
    }
}
