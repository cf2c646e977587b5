//! The files that a tokenizer and its chat template are made from.

use std::path::Path;

use crate::{
    ModelError, Overrides,
    files::{
        CHAT_TEMPLATE_JINJA, CHAT_TEMPLATE_JSON, CONFIG, SPECIAL_TOKENS_MAP, TOKENIZER,
        TOKENIZER_CONFIG, TOOL_TEMPLATE, read_optional,
    },
    tiktoken,
};

/// The contents of the files that turn text into tokens, without byte-order marks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextFiles {
    pub tokenizer: String,
    pub tokenizer_config: Option<String>,
    pub special_tokens_map: Option<String>,
    pub chat_template_jinja: Option<String>,
    pub chat_template_json: Option<String>,
    pub tool_template: Option<String>,
}

impl TextFiles {
    pub(crate) fn read(folder: &Path, overrides: &Overrides) -> Result<Self, ModelError> {
        let remedy = "save the tokenizer again with a recent `transformers`, which writes it";
        let path = folder.join(TOKENIZER);
        let tokenizer_config = read_optional(&folder.join(TOKENIZER_CONFIG))?;
        let tokenizer = match read_optional(&path)? {
            None => tiktoken::convert(folder, tokenizer_config.as_deref())?,
            json => json,
        };
        let mut text = Self {
            tokenizer: tokenizer.ok_or(ModelError::Missing { path, remedy })?,
            tokenizer_config,
            special_tokens_map: read_optional(&folder.join(SPECIAL_TOKENS_MAP))?,
            chat_template_jinja: read_optional(&folder.join(CHAT_TEMPLATE_JINJA))?,
            chat_template_json: read_optional(&folder.join(CHAT_TEMPLATE_JSON))?,
            tool_template: read_optional(&folder.join(TOOL_TEMPLATE))?,
        };
        if let Some(template) = &overrides.chat_template {
            (text.chat_template_jinja, text.tool_template) = (Some(template.clone()), None);
        }
        Ok(text)
    }

    /// With the model's own config, by name.
    pub(crate) fn named<'a>(
        &'a self,
        config: &'a String,
    ) -> impl Iterator<Item = (&'static str, &'a str)> {
        let files = [
            (CONFIG, Some(config)),
            (TOKENIZER, Some(&self.tokenizer)),
            (TOKENIZER_CONFIG, self.tokenizer_config.as_ref()),
            (SPECIAL_TOKENS_MAP, self.special_tokens_map.as_ref()),
            (CHAT_TEMPLATE_JINJA, self.chat_template_jinja.as_ref()),
            (CHAT_TEMPLATE_JSON, self.chat_template_json.as_ref()),
            (TOOL_TEMPLATE, self.tool_template.as_ref()),
        ];
        files.into_iter().filter_map(|(name, text)| Some((name, text?.as_str())))
    }
}
