//! Tokenizer, chat template, streaming detokenizer and stop strings.
