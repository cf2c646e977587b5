//! BERT, RoBERTa and XLM-R, which are encoders. The last two count positions from their padding token.

use baton_core::TokenId;
use serde_json::json;

use super::kit::{AttentionSpec, Module};
use crate::{
    Activation, Attention, Encoder, EncoderBlock, LayerNorm, Mlp, Op, Pooler, Result, TextEncoder,
    Weight,
    checkpoint::Checkpoint,
    config::{Config, Fields},
    pooling::{BARE_MODEL, CLASSIFIER},
};

/// The model type, the start of its architectures' names, and whether it is a RoBERTa.
const FAMILIES: [(&str, &str, bool); 3] =
    [("bert", "Bert", false), ("roberta", "Roberta", true), ("xlm-roberta", "XLMRoberta", true)];
/// The ends of those names. The heads that predict tokens go unused.
const HEADS: [&str; 4] = [BARE_MODEL, CLASSIFIER, "ForMaskedLM", "ForPreTraining"];

pub(super) fn model_types() -> [&'static str; 3] {
    FAMILIES.map(|(model_type, ..)| model_type)
}

pub(crate) struct Bert {
    pub config: Config,
    attention: AttentionSpec,
    inner: usize,
    activation: Activation,
    token_types: usize,
    /// Only a RoBERTa's.
    padding: Option<TokenId>,
    pub max_positions: usize,
}

impl Bert {
    /// `None` for a config of another family.
    pub fn read(file: &Fields) -> Result<Option<Self>> {
        let model_type: String = file.require("model_type")?;
        let family = FAMILIES.into_iter().find(|&(known, ..)| known == model_type);
        let Some((model_type, stem, is_roberta)) = family else { return Ok(None) };
        let architectures: Vec<String> = file.get("architectures")?.unwrap_or_default();
        let is_known = |name: &str| name.strip_prefix(stem).is_some_and(|end| HEADS.contains(&end));
        if let Some(other) = architectures.iter().find(|name| !is_known(name)) {
            let remedy = format!("use a {stem}{BARE_MODEL} or {stem}{CLASSIFIER} checkpoint");
            return Err(file.unsupported(format!("the architecture {other:?}"), remedy));
        }
        let defaults = json!({
            "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "type_vocab_size": 2,
            "hidden_act": "gelu", "pad_token_id": 1,
        });
        let config = Config::new(&file.clone().without("is_causal"), model_type, defaults)?;
        config.refuse_unless("position_embedding_type", &[json!("absolute")])?;
        config.refuse_unless("is_decoder", &[json!(false)])?;
        config.refuse_unless("quantization_config", &[])?;
        let activation = match config.require::<String>("hidden_act")?.as_str() {
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            other => {
                let what = format!("`hidden_act` {other:?}");
                return Err(config.unsupported(what, "only gelu and gelu_new are"));
            }
        };
        let padding: Option<TokenId> =
            is_roberta.then(|| config.require("pad_token_id")).transpose()?;
        let first_position = padding.map_or(0, |id| id as usize + 1);
        if first_position >= config.declared_positions {
            return Err(config.invalid("`pad_token_id` leaves no position for other tokens"));
        }
        Ok(Some(Self {
            attention: AttentionSpec::with_heads(&config, None, None)?,
            inner: config.required_size("intermediate_size")?,
            activation,
            token_types: config.required_size("type_vocab_size")?,
            padding,
            max_positions: config.declared_positions - first_position,
            config,
        }))
    }

    /// Returns the encoder, and the record of the tensors that it took. If `classifies`, `pooler`
    /// gets the checkpoint's head.
    pub fn build(
        &self,
        checkpoint: Checkpoint,
        pooler: &mut Pooler,
        classifies: bool,
    ) -> Result<(TextEncoder, Vec<Weight>)> {
        let (config, hidden) = (&self.config, self.config.hidden_size);
        let root = Module::root(&checkpoint, config);
        let name = if self.padding.is_some() { "roberta" } else { "bert" };
        let model = root.child(if checkpoint.has_prefix(&format!("{name}.")) { name } else { "" });
        let embeddings = model.child("embeddings");
        let table = |name, rows| embeddings.child(name).tensor("weight", &[rows, hidden]);
        // A RoBERTa's tokenizer gives it no types, whatever the size of its table.
        let used_types = if self.padding.is_some() { 1 } else { self.token_types.min(2) };
        let mut encoder = TextEncoder {
            vocab_size: config.vocab_size,
            max_positions: self.max_positions,
            tokens: table("word_embeddings", config.vocab_size)?,
            token_types: table("token_type_embeddings", self.token_types)?.rows(0..used_types),
            positions: table("position_embeddings", config.declared_positions)?,
            padding: self.padding,
            norm: layer_norm(&embeddings)?,
            encoder: Encoder { blocks: Vec::new() },
        };
        for index in 0..config.num_layers {
            let layer = model.child(&format!("encoder.layer.{index}"));
            encoder.encoder.blocks.extend(self.layer(index, &layer)?);
        }
        if classifies {
            let (dense, classifier) = match self.padding {
                Some(_) => ("classifier.dense".into(), "classifier.out_proj"),
                None => (model.full_name("pooler.dense"), "classifier"),
            };
            pooler.dense = Some(root.linear(&dense, [hidden, hidden], true)?);
            pooler.classifier = Some(root.linear(classifier, [1, hidden], true)?);
        }
        model.discard("pooler.");
        let modules = ["embeddings.", "encoder."].map(|name| model.full_name(name));
        Ok((encoder, checkpoint.finish(&modules)?))
    }

    fn layer(&self, index: usize, layer: &Module) -> Result<[EncoderBlock; 2]> {
        let AttentionSpec { heads, head_dim, scale, .. } = self.attention;
        let (hidden, width) = (self.config.hidden_size, heads * head_dim);
        let (projections, output) =
            (layer.child("attention.self"), layer.child("attention.output"));
        let project = |name| projections.linear(name, [width, hidden], true);
        let attention = Attention {
            heads,
            kv_heads: heads,
            head_dim,
            scale,
            window: None,
            rope: None,
            query_scaling: None,
            sinks: None,
            q: project("query")?,
            q_norm: None,
            kv: Some(projections.keys_values(project("key")?, Some(project("value")?))),
            cache_layer: index,
            gate: None,
            o: output.linear("dense", [hidden, width], true)?,
        };
        let mlp = Mlp {
            gate: None,
            up: layer.linear("intermediate.dense", [self.inner, hidden], true)?,
            down: layer.linear("output.dense", [hidden, self.inner], true)?,
            activation: self.activation,
        };
        let block = |op, norm| EncoderBlock { op, norm, norm_first: false };
        Ok([
            block(Op::Attention(attention), layer_norm(&output)?),
            block(Op::Mlp(mlp), layer_norm(&layer.child("output"))?),
        ])
    }
}

/// The oldest checkpoints have TensorFlow's names for its tensors.
fn layer_norm(parent: &Module) -> Result<LayerNorm> {
    let (module, config) = (parent.child("LayerNorm"), parent.config);
    let [weight, bias] = if module.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
    let take = |name| module.tensor(name, &[config.hidden_size]);
    Ok(LayerNorm { weight: take(weight)?, bias: take(bias)?, eps: config.norm_eps })
}
