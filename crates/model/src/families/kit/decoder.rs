//! Puts a family's layers between an embedding and a head.

use super::Module;
use crate::{
    Decoder, Embedding, Head, Result, Tensor, Weight, checkpoint::Checkpoint, config::Config,
    families::Architecture,
};

/// Where a checkpoint keeps the text model and its head: alone, as `transformers` holds a
/// multimodal model, as it saves the older of those, as SmolVLM and Nemotron-H are published, and
/// as a model without a head is saved.
const PLACES: [(&str, &str); 6] = [
    ("model", "lm_head"),
    ("model.language_model", "lm_head"),
    ("language_model.model", "language_model.lm_head"),
    ("model.text_model", "lm_head"),
    ("backbone", "lm_head"),
    ("", "lm_head"),
];

/// Returns the decoder, and the record of the tensors that it took.
pub(crate) fn build_decoder(
    architecture: &dyn Architecture,
    config: &Config,
    checkpoint: Checkpoint,
) -> Result<(Decoder, Vec<Weight>)> {
    let root = Module::root(&checkpoint, config);
    let has_layers =
        |(model, _): &(&str, &str)| checkpoint.has_prefix(&root.child(model).full_name("layers."));
    let (model, head) = PLACES.into_iter().find(has_layers).unwrap_or(PLACES[0]);
    let (model, head) = (root.child(model), root.child(head));

    let ([table, norm], rope) = (architecture.outer_modules(), architecture.rope());
    let (embedding, head_weights) = embedding_and_head(&model, [table, norm], &head)?;
    let mut decoder = Decoder {
        vocab_size: config.vocab_size,
        hidden_size: config.hidden_size,
        max_positions: rope.map_or(config.declared_positions, |rope| rope.max_positions),
        numerics: rope.and_then(|rope| rope.numerics),
        embedding,
        blocks: Vec::new(),
        head: head_weights,
        files: checkpoint.files(),
    };
    for index in 0..config.num_layers {
        decoder.blocks.extend(architecture.layer(index, &model.child(&format!("layers.{index}")))?);
    }
    architecture.adjust(&mut decoder, &model)?;

    let modules = [table, "layers.", &format!("{norm}.")].map(|name| model.full_name(name));
    let modules = [&modules[..], &[head.full_name("")]].concat();
    Ok((decoder, checkpoint.finish(&modules)?))
}

/// A tied pair may be stored under either name or both. `transformers` unties two that differ.
fn embedding_and_head(
    model: &Module,
    [table, norm]: [&str; 2],
    head: &Module,
) -> Result<(Embedding, Head)> {
    let (config, checkpoint) = (model.config, model.checkpoint);
    let (shape, tied) = ([config.vocab_size, config.hidden_size], config.tied_embeddings);
    let (table_name, head_name) =
        (model.child(table).full_name("weight"), head.full_name("weight"));
    let under_head =
        tied && !checkpoint.has_weight(&table_name) && checkpoint.has_weight(&head_name);
    let table = checkpoint.weight(if under_head { &head_name } else { &table_name }, &shape)?;
    let norm = model.norm(norm)?;
    let stored = (!tied || checkpoint.has_weight(&head_name))
        .then(|| checkpoint.unrecorded_weight(&head_name, &shape))
        .transpose()?;
    let own = stored.filter(|weight| !(tied && weight.is_copy_of(&table)));
    let head = Head {
        norm,
        tied: own.is_none() && matches!(table, Weight::Dense(_)),
        linear: own.map_or_else(|| table.clone(), |own| checkpoint.record(own)).into(),
        scale: 1.0,
        softcap: None,
    };
    // Executors look rows up in a plain table.
    let table = match table {
        Weight::Dense(table) => table,
        quantized => Tensor::from_f32(&quantized.to_f32(), &shape),
    };
    Ok((Embedding { table, scale: 1.0, per_layer: None }, head))
}
