//! The files of a model folder, and reading those that are text.

use std::{fs, io::ErrorKind, path::Path};

use crate::ModelError;
pub use crate::pooling::sentence_transformers_files;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// What Kimi's folders have in its place.
pub const TIKTOKEN: &str = "tiktoken.model";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE_JINJA: &str = "chat_template.jinja";
pub const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
/// The only one of a model's additional templates that a request can select.
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// What quantizers write beside a `config.json` that may not declare their work.
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub const GPTQ_CONFIG: &str = "quantize_config.json";
pub const AWQ_CONFIG: &str = "quant_config.json";
/// The files of sentence-transformers. The first names folders that have a `config.json` each.
pub const MODULES: &str = "modules.json";
pub const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
pub const SENTENCE_CONFIG: &str = "config_sentence_transformers.json";
/// How a multimodal model's images are prepared. The second may hold the first's keys too.
pub const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// A LoRA adapter, as PEFT saves it.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

pub(crate) fn read_required(path: &Path, remedy: &'static str) -> Result<String, ModelError> {
    read_optional(path)?.ok_or_else(|| ModelError::Missing { path: path.into(), remedy })
}

/// A dangling link is an error: taking it for an absent file would silently change the defaults.
pub fn read_optional(path: &Path) -> Result<Option<String>, ModelError> {
    match fs::read(path) {
        // A byte-order mark is dropped, and selects UTF-16 if it is that encoding's.
        Ok(bytes) => match encoding_rs::UTF_8.decode(&bytes) {
            (text, _, false) => Ok(Some(text.into_owned())),
            _ => Err(ModelError::invalid(path, "this is not valid text; save it as UTF-8")),
        },
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(ModelError::io("read", path)(error))
        }
        Err(_) if path.is_symlink() => Err(dangling_link(path)),
        Err(_) => Ok(None),
    }
}

pub(crate) fn dangling_link(path: &Path) -> ModelError {
    ModelError::invalid(path, "the link's target is missing; copy or mount it too")
}
