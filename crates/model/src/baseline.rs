//! What new weights must have in common with the model that they replace.
//!
//! A trainer writes the small files anew, in its own library's spelling. So they are compared by
//! what they mean, and not by their bytes.

use std::{collections::BTreeSet, path::Path};

use baton_vision::ImageProcessor;
use serde_json::{Value, json};

use crate::{
    GenerationDefaults, Model, ModelError, Overrides, Result, Tensors, TextFiles,
    checkpoint::check_trained, config::Fields, files, model::read_config,
};

/// A model without its weights.
#[derive(Clone, Debug)]
pub struct Baseline {
    overrides: Overrides,
    config_json: String,
    text: TextFiles,
    generation: GenerationDefaults,
    pooler_json: Option<String>,
    /// Without the hash of its tower.
    image_processor: Option<ImageProcessor>,
    /// Those of its checkpoint, without a head that is only a copy of the embedding.
    tensor_names: BTreeSet<String>,
    is_tied: bool,
}

impl Baseline {
    /// `overrides` are those that `model` was opened with.
    pub fn of(model: &Model, overrides: Overrides) -> Self {
        let (is_tied, names) = (model.decoder.head.tied, || model.stored.names());
        let has_table = names().any(|name| name.contains("embed"));
        let own = names().filter(|name| !(is_tied && has_table && is_head(name)));
        Self {
            tensor_names: own.map(str::to_owned).collect(),
            is_tied,
            overrides,
            config_json: model.config_json.clone(),
            text: model.text.clone(),
            generation: model.generation.clone(),
            pooler_json: pooler_json(model),
            image_processor: model.vision.as_ref().map(|vision| vision.processor.clone()),
        }
    }

    pub fn tokenizer(&self) -> &str {
        &self.text.tokenizer
    }

    /// Makes a whole checkpoint of what a trainer has `sent`, which may be only the tensors that it has
    /// changed. The others come from the `served` ones. `folder` is as for [`Self::open`].
    pub fn complete(
        &self,
        folder: &Path,
        sent: Tensors,
        served: impl FnOnce() -> Result<Tensors, String>,
    ) -> Result<Tensors, String> {
        let is_known =
            |name: &str| self.tensor_names.contains(name) || self.is_tied && is_head(name);
        // With the served tensors added, one under a wrong name would be ignored.
        if let Some(other) = sent.names().find(|name| !is_known(name)) {
            return self.open(folder, || Ok(sent.clone())).map(|model| model.stored).map_err(|why| {
                format!(
                    "the model's checkpoint has no tensor {other:?}, and those that were sent are \
                     no whole model by themselves ({why}); send them under the checkpoint's names"
                )
            });
        }
        if self.tensor_names.iter().all(|name| sent.has(name)) {
            return Ok(sent);
        }
        let is_copy =
            |name: &str| self.is_tied && is_head(name) && !self.tensor_names.contains(name);
        Ok(sent.filled_from(&served()?, |name| !is_copy(name)))
    }

    /// Opens a folder that differs from this model only in its weights, which are those of `tensors`.
    /// One with no tokenizer gets this model's.
    pub fn open(&self, folder: &Path, tensors: impl FnOnce() -> Result<Tensors>) -> Result<Model> {
        let has_tokenizer =
            [files::TOKENIZER, files::TIKTOKEN].iter().any(|name| folder.join(name).exists());
        let text = || match has_tokenizer {
            true => TextFiles::read(folder, &self.overrides),
            false => Ok(self.text.clone()),
        };
        let differs = |file: &str, what: &str| {
            let problem = format!(
                "{what} not the served model's; an update changes only the weights, so copy the \
                 served model's file, or restart on this folder"
            );
            Err(ModelError::invalid(&folder.join(file), problem))
        };
        let config = read_config(folder, &self.overrides)?;
        let mut model = Model::assemble(folder, &self.overrides, config, text, tensors)?;
        if model.config_json != self.config_json {
            // Both are built over the new tensors, so any difference comes from the configs.
            let fields = Fields::parse(&folder.join(files::CONFIG), &self.config_json)?;
            let (config, stored) =
                ((self.config_json.clone(), fields), || Ok(model.stored.clone()));
            let as_served = Model::assemble(folder, &self.overrides, config, text, stored);
            if !as_served.is_ok_and(|as_served| blocks(&as_served) == blocks(&model)) {
                return differs(files::CONFIG, "the architecture that it describes is");
            }
        }
        if !same_tokenizer(&model.text.tokenizer, &self.text.tokenizer) {
            let problem = "the tokenizer is not the served model's; an update changes only the \
                           weights, so remove this file to keep the served one, or restart on this folder";
            return Err(ModelError::invalid(&folder.join(files::TOKENIZER), problem));
        }
        if chat_template(&model.text) != chat_template(&self.text) {
            return differs(files::CHAT_TEMPLATE_JINJA, "the chat template is");
        }
        if pooler_json(&model) != self.pooler_json {
            return differs(files::MODULES, "the way of pooling is");
        }
        if model.pooler.is_none() && model.generation != self.generation {
            return differs(files::GENERATION_CONFIG, "the stop tokens or sampling defaults are");
        }
        match (&self.image_processor, &model.vision) {
            (Some(_), None) => {
                let problem = "the served model takes images, and this folder has no usable \
                               vision tower or no settings for its processor; save the processor too";
                return Err(ModelError::invalid(folder, problem));
            }
            (Some(served), Some(vision)) if *served != vision.processor => {
                return differs(files::PROCESSOR_FILES[0], "the image processor's settings are");
            }
            (Some(_), Some(_)) => {}
            (None, _) => model.vision = None,
        }
        check_trained(&model.stored)?;
        Ok(model)
    }
}

fn is_head(name: &str) -> bool {
    name.ends_with("lm_head.weight")
}

/// Every setting and shape of the model. A tensor shows none of its values.
fn blocks(model: &Model) -> String {
    format!("{:?}", (&model.decoder, &model.pooler, &model.vision))
}

fn pooler_json(model: &Model) -> Option<String> {
    model.pooler.as_ref().map(|(_, config)| config.to_json())
}

fn same_tokenizer(one: &str, other: &str) -> bool {
    one == other || tokenizer_meaning(one).is_some_and(|it| Some(it) == tokenizer_meaning(other))
}

/// Without a trainer's padding and truncation, and what releases of `tokenizers` spell differently.
fn tokenizer_meaning(json: &str) -> Option<Value> {
    let mut tokenizer: Value = serde_json::from_str(json).ok()?;
    tokenizer.as_object_mut()?.retain(|key, _| key != "padding" && key != "truncation");
    // `transformers` writes a template that adds nothing where there was none.
    let part = |id, type_id| json!({"Sequence": {"id": id, "type_id": type_id}});
    let idle = json!({"type": "TemplateProcessing", "single": [part("A", 0)],
        "pair": [part("A", 0), part("B", 1)], "special_tokens": {}});
    if tokenizer["post_processor"] == idle {
        tokenizer["post_processor"] = Value::Null;
    }
    // One type serves in three places, and each reads only some of its settings.
    if tokenizer["decoder"]["type"] == "ByteLevel" {
        tokenizer["decoder"] = "ByteLevel".into();
    }
    remove_key(&mut tokenizer["pre_tokenizer"], "trim_offsets");
    let model = tokenizer.get_mut("model")?.as_object_mut()?;
    model.retain(|_, value| !value.is_null() && *value != false && *value != "");
    for merge in model.get_mut("merges").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some((left, right)) = merge.as_str().and_then(|merge| merge.split_once(' ')) {
            *merge = vec![left, right].into();
        }
    }
    Some(tokenizer)
}

/// At any depth.
fn remove_key(value: &mut Value, key: &str) {
    match value {
        Value::Object(fields) => {
            fields.remove(key);
            fields.values_mut().for_each(|value| remove_key(value, key));
        }
        Value::Array(values) => values.iter_mut().for_each(|value| remove_key(value, key)),
        _ => {}
    }
}

/// The default one, in whichever file it is.
fn chat_template(text: &TextFiles) -> Option<String> {
    let within = |json: &Option<String>| {
        let file: Value = serde_json::from_str(json.as_ref()?).ok()?;
        let template = match file.get("chat_template")? {
            Value::Array(named) => &named.iter().find(|it| it["name"] == "default")?["template"],
            only => only,
        };
        template.as_str().map(str::to_owned)
    };
    let template = text.chat_template_jinja.clone();
    let template = template.or_else(|| within(&text.chat_template_json));
    template.or_else(|| within(&text.tokenizer_config)).map(|it| it.replace("\r\n", "\n"))
}
