//! The crate as a gateway uses it, against what `make_reference.py` recorded from transformers.

mod control;
mod decoding;
mod deepseek;
mod files;
mod harmony;
mod history;
mod reference;
mod split;
mod stop;
mod templates;
mod thinking;
mod tools;
