//! The bytes of every token, worked out once so that streaming is a table look-up.
//!
//! The `tokenizers` crate decodes whole sequences to strings. Streaming with it means decoding a
//! window again for each token, and it cannot tell half a character from a real U+FFFD.

use baton_core::TokenId;
use tokenizers::{Decoder, DecoderWrapper};

use crate::LoadError;
use crate::files::TOKENIZER;

/// Ids above this mean a damaged file; the largest real vocabularies have about 2^18 tokens.
const TOKEN_ID_MAX: TokenId = 1 << 24;

pub(crate) struct Vocabulary {
    pieces: Vec<Option<Piece>>,
}

#[derive(Clone)]
pub(crate) struct Piece {
    pub bytes: Box<[u8]>,
    /// What the token gives at the start of a text, where that differs: often no leading space.
    pub opening_bytes: Option<Box<[u8]>>,
    pub is_special: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self, LoadError> {
        let speller = Speller::new(tokenizer.get_decoder())?;
        let added = tokenizer.get_added_tokens_decoder();
        let plain = tokenizer.get_vocab(false);
        let last_id = plain.values().chain(added.keys()).copied().max().unwrap_or(0);
        if last_id > TOKEN_ID_MAX {
            return Err(LoadError::invalid(TOKENIZER, format!("token id {last_id} is too large")));
        }

        let mut pieces = vec![None; last_id as usize + 1];
        for (token, id) in plain {
            pieces[id as usize] = Some(speller.piece(&token)?);
        }
        for (id, token) in added {
            let piece = speller.added_piece(&token.content, tokenizer.id_to_token(id))?;
            pieces[id as usize] = Some(Piece { is_special: token.special, ..piece });
        }
        Ok(Self { pieces })
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, id: TokenId) -> Option<&Piece> {
        self.pieces.get(id as usize)?.as_ref()
    }

    pub fn bytes(&self, id: TokenId) -> &[u8] {
        self.piece(id).map_or(&[], |piece| &piece.bytes)
    }
}

impl Piece {
    fn of(bytes: impl Into<Box<[u8]>>) -> Self {
        Self { bytes: bytes.into(), opening_bytes: None, is_special: false }
    }
}

/// Finds the bytes behind a token's spelling in `tokenizer.json`.
struct Speller<'a> {
    decoder: Option<&'a DecoderWrapper>,
    /// Each character of a spelling stands for one byte.
    byte_level: bool,
    /// `<0xNN>` stands for one byte.
    byte_fallback: bool,
}

impl<'a> Speller<'a> {
    fn new(decoder: Option<&'a DecoderWrapper>) -> Result<Self, LoadError> {
        let mut speller = Self { decoder, byte_level: false, byte_fallback: false };
        let mut stages = Vec::from_iter(decoder);
        while let Some(stage) = stages.pop() {
            match stage {
                DecoderWrapper::Sequence(sequence) => stages.extend(sequence.get_decoders()),
                DecoderWrapper::ByteLevel(_) => speller.byte_level = true,
                DecoderWrapper::ByteFallback(_) => speller.byte_fallback = true,
                // With these, a token's text depends on which tokens are beside it.
                DecoderWrapper::BPE(_) => return Err(LoadError::UnsupportedDecoder("BPEDecoder")),
                DecoderWrapper::CTC(_) => return Err(LoadError::UnsupportedDecoder("CTC")),
                _ => {}
            }
        }
        Ok(speller)
    }

    fn piece(&self, token: &str) -> Result<Piece, LoadError> {
        if self.byte_level {
            let bytes = token.chars().map(byte_level_byte).collect::<Option<Vec<u8>>>();
            return Ok(Piece::of(bytes.unwrap_or_else(|| token.into())));
        }
        match fallback_byte(token) {
            Some(byte) if self.byte_fallback && !byte.is_ascii() => Ok(Piece::of([byte])),
            _ => self.decoded_piece(token),
        }
    }

    /// Added tokens are stored as plain text, even in a byte-level vocabulary. Other decoders get
    /// the `normalized` form, which may stand for a space before the token too.
    fn added_piece(&self, token: &str, normalized: Option<String>) -> Result<Piece, LoadError> {
        if self.byte_level {
            return Ok(Piece::of(token.as_bytes()));
        }
        self.piece(normalized.as_deref().unwrap_or(token))
    }

    /// Asks the decoder for the token's text alone, and after another token.
    fn decoded_piece(&self, token: &str) -> Result<Piece, LoadError> {
        const ANCHOR: &str = "a";
        let opening = self.decode(&[token])?;
        let pair = self.decode(&[ANCHOR, token])?;
        let inner = pair.strip_prefix(ANCHOR).unwrap_or(&pair);
        let opening_bytes = (opening != inner).then(|| opening.into_bytes().into());
        Ok(Piece { opening_bytes, ..Piece::of(inner.as_bytes()) })
    }

    fn decode(&self, tokens: &[&str]) -> Result<String, LoadError> {
        let Some(decoder) = self.decoder else { return Ok(tokens.join(" ")) };
        let tokens = tokens.iter().map(|&token| token.to_owned()).collect();
        decoder.decode(tokens).map_err(|error| LoadError::invalid(TOKENIZER, error))
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// In GPT-2's alphabet a printable byte is its own character, and the other bytes take the
/// characters from U+0100 on, in order.
fn byte_level_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}
