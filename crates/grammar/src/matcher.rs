//! One answer's place in its grammar.

use baton_core::TokenId;
use llguidance::Matcher as Parser;

use crate::GrammarError;

pub struct Matcher {
    parser: Parser,
    /// The parser's end of text. The model's tokens are those below it.
    end: TokenId,
    /// How much of the answer the parser has been through.
    consumed: usize,
}

impl Matcher {
    pub(crate) fn new(
        mut parser: Parser,
        end: TokenId,
        output: &[TokenId],
    ) -> Result<Self, GrammarError> {
        let consumed = parser.try_consume_tokens(output).map_err(GrammarError::refused)?;
        if consumed < output.len() {
            return Err(GrammarError::Mismatch);
        }
        Ok(Self { parser, end, consumed })
    }

    /// The tokens that may follow `output`, as in [`baton_core::TokenMask`]. `output` is the whole
    /// answer, and extends that of the call before. The `stop_tokens` are allowed where the answer
    /// is complete, and nowhere else.
    pub fn mask(
        &mut self,
        output: &[TokenId],
        stop_tokens: &[TokenId],
    ) -> Result<Vec<u32>, GrammarError> {
        for &token in &output[self.consumed..] {
            self.parser.consume_token(token).map_err(GrammarError::refused)?;
        }
        self.consumed = output.len();
        let mut mask = self.parser.compute_mask_or_eos().map_err(GrammarError::refused)?;
        let is_complete = mask.is_allowed(self.end);
        mask.disallow_token(self.end);
        stop_tokens.iter().for_each(|&token| mask.set(token as usize, is_complete));
        if mask.is_zero() {
            return Err(GrammarError::DeadEnd);
        }
        Ok(mask.as_slice().to_vec())
    }
}
