//! Finds the family that a config belongs to, and reads the config with that family's defaults.

use super::{FAMILIES, Family, WRAPPERS, Wrapper, unsupported};
use crate::{
    Result,
    config::{Config, Fields},
    pooling::{BARE_MODEL, CLASSIFIER},
    quant::Quantization,
};

/// Reads a whole file. Of a multimodal model, it takes the text model.
pub(crate) fn recognize(file: &Fields) -> Result<(&'static Family, Config)> {
    let model_type: String = file.require("model_type")?;
    if let Some(wrapper) = WRAPPERS.iter().find(|x| x.model_type == model_type) {
        return unwrap(file, wrapper);
    }
    refuse_other_architectures(file, family(file, &model_type)?.architectures)?;
    recognize_text_model(file)
}

/// For layers of the family's kind, whatever is built from them.
pub(crate) fn recognize_text_model(fields: &Fields) -> Result<(&'static Family, Config)> {
    let family = family(fields, &fields.require::<String>("model_type")?)?;
    Ok((family, Config::new(fields, family.model_type, (family.defaults)())?))
}

fn unwrap(file: &Fields, wrapper: &Wrapper) -> Result<(&'static Family, Config)> {
    let text = file.object("text_config")?;
    let text = text.ok_or_else(|| file.invalid("`text_config` is missing"))?;
    let family = match text.get::<String>("model_type")? {
        Some(model_type) if model_type != wrapper.model_type => family(&text, &model_type)?,
        _ => wrapper.text,
    };
    refuse_other_architectures(file, &[&[wrapper.architecture], family.architectures].concat())?;
    let mut config = Config::new(&text, family.model_type, (family.defaults)())?;
    config.tied_embeddings |= file.get("tie_word_embeddings")?.unwrap_or(true);
    config.quantization = Quantization::read(file)?.or(config.quantization);
    Ok((family, config))
}

fn family(fields: &Fields, model_type: &str) -> Result<&'static Family> {
    let family = FAMILIES.iter().copied().find(|family| family.model_type == model_type);
    family.ok_or_else(|| unsupported::model_type(fields, model_type))
}

fn refuse_other_architectures(file: &Fields, known: &[&str]) -> Result<()> {
    let architectures: Vec<String> = file.get("architectures")?.unwrap_or_default();
    // Early Llama conversions spell theirs `LLaMAForCausalLM`.
    let is_listed = |name: &str| known.iter().any(|known| name.eq_ignore_ascii_case(known));
    // These have the same layers, under a head for pooling.
    let is_known = |name: &str| {
        let stem = name.strip_suffix(BARE_MODEL).or(name.strip_suffix(CLASSIFIER));
        is_listed(name) || stem.is_some_and(|stem| is_listed(&format!("{stem}ForCausalLM")))
    };
    match architectures.iter().find(|name| !is_known(name)) {
        Some(other) => Err(file.unsupported(
            format!("the architecture {other:?}"),
            format!("use a {} checkpoint", known[0]),
        )),
        None => Ok(()),
    }
}
