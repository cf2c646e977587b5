//! Calls that are a name and then its arguments.

use super::schema::{Types, parameter_names};
use super::transcoder::Transcoder;
use super::{Draft, Step};
use crate::Tools;
use crate::tools::is_name_character;

/// `f[ARGS]{...}`, as newer Mistral models write.
#[derive(Default)]
pub(super) struct MistralCall {
    head: String,
    arguments: Transcoder,
}

impl MistralCall {
    pub fn push(&mut self, character: char, draft: &mut Draft) -> Step {
        if draft.name.is_none() {
            if is_name_character(character) || matches!(character, '[' | ']') {
                self.head.push(character);
                return Step::More;
            }
            if character != '{' {
                return Step::Stray(character.into());
            }
            draft.name = self.head.split('[').next().map(str::to_owned);
        }
        draft.transcode(&mut self.arguments, character)
    }

    pub fn flush(&mut self, draft: &mut Draft) {
        self.arguments.flush(&mut draft.arguments);
    }
}

/// `f{key:<|"|>text<|"|>,n:1}`, which follows `call:` in Gemma 4's answers.
#[derive(Default)]
pub(super) struct GemmaCall {
    name: String,
    arguments: Option<Transcoder>,
}

impl GemmaCall {
    pub fn push(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        if let Some(arguments) = &mut self.arguments {
            return draft.transcode(arguments, character);
        }
        let closer = match character {
            '{' => '}',
            '(' => ')',
            // The closing marker, after a call without arguments.
            '<' => {
                draft.name = Some(self.name.clone());
                draft.arguments.push_str("{}");
                return Step::Stray(character.into());
            }
            _ if is_name_character(character) => {
                self.name.push(character);
                return Step::More;
            }
            _ => return Step::Stray(character.into()),
        };
        let strings = tools.parameters(&self.name).into_iter().flat_map(|schema| {
            parameter_names(schema)
                .filter(|key| Types::of_parameter(schema, key).are_string_or_null())
        });
        let strings = strings.cloned().collect();
        self.arguments = Some(Transcoder::for_keywords(closer, strings, &mut draft.arguments));
        draft.name = Some(self.name.clone());
        Step::More
    }

    pub fn flush(&mut self, draft: &mut Draft) {
        if let Some(arguments) = &mut self.arguments {
            arguments.flush(&mut draft.arguments);
        }
    }
}
