//! A whole smaller model as the drafter.

use std::{collections::BTreeMap, path::Path};

use baton_core::TokenId;
use serde::Deserialize;

use crate::{DraftModel, Model, ModelError, Overrides, files};

impl DraftModel {
    /// Opens any model without a recurrent state that numbers its tokens as `target` does.
    pub fn standalone(folder: &Path, target: &Model) -> Result<Self, ModelError> {
        let stored = || target.stored.open_alike(folder);
        let Model { decoder, text, .. } = Model::open_over(folder, &Overrides::default(), stored)?;
        if decoder.recurrents().next().is_some() {
            let problem = "a draft_model cannot have recurrent layers, since their state cannot take \
                           drafts back; use mtp, ngram, or a model that has only attention";
            return Err(ModelError::misfit(folder, problem));
        }
        let vocab_size = target.decoder.vocab_size;
        super::require_same(folder, "vocabulary size", decoder.vocab_size, vocab_size)?;
        if text.tokenizer != target.text.tokenizer {
            let ours = pieces(folder, &text.tokenizer)?;
            let theirs = pieces(&target.folder, &target.text.tokenizer)?;
            // One model often names a few spare ids that another leaves out.
            let differs = |(id, piece)| Some((id, piece, theirs.get(id).filter(|x| *x != piece)?));
            if let Some((id, ours, theirs)) = ours.iter().find_map(differs) {
                let problem = format!(
                    "its tokenizer has {ours:?} as token {id}, where the model's has {theirs:?}"
                );
                return Err(ModelError::misfit(folder, problem));
            }
        }
        Ok(Self {
            decoder,
            shares_embedding: false,
            shares_head: false,
            target_ids: None,
            states: None,
        })
    }
}

#[derive(Deserialize)]
struct TokenizerFile {
    model: TokenizerModel,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct TokenizerModel {
    vocab: Vocabulary,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocabulary {
    Numbered(BTreeMap<String, TokenId>),
    /// Unigram's pieces and scores, in the order of their ids.
    Listed(Vec<(String, f64)>),
}

#[derive(Deserialize)]
struct AddedToken {
    id: TokenId,
    content: String,
}

/// The text of each token that the tokenizer of `folder` has.
fn pieces(folder: &Path, json: &str) -> Result<BTreeMap<TokenId, String>, ModelError> {
    let file: TokenizerFile = serde_json::from_str(json).map_err(|error| {
        ModelError::invalid(&folder.join(files::TOKENIZER), format!("not a tokenizer ({error})"))
    })?;
    let mut pieces: BTreeMap<_, _> = match file.model.vocab {
        Vocabulary::Numbered(ids) => ids.into_iter().map(|(piece, id)| (id, piece)).collect(),
        Vocabulary::Listed(list) => (0..).zip(list.into_iter().map(|(piece, _)| piece)).collect(),
    };
    pieces.extend(file.added_tokens.into_iter().map(|token| (token.id, token.content)));
    Ok(pieces)
}
