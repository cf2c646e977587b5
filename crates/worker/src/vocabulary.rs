//! What each of the model's tokens spells, which only grammars need to know.

use baton_grammar::TokenTexts;
use baton_text::Tokenizer;

use crate::ModelCard;

/// By the gateway's own tokenizer, so that a grammar sees the very bytes that the client will.
pub(crate) fn token_texts(card: &ModelCard, vocab_size: u32) -> Result<TokenTexts, String> {
    let tokenizer = Tokenizer::from_files(|name| card.text_files.get(name).map(Vec::as_slice))
        .map_err(|error| error.to_string())?;
    let text = |id| if tokenizer.is_special(id) { &[] } else { tokenizer.token_bytes(id) };
    Ok((0..vocab_size).map(|id| text(id).to_vec()).collect())
}
