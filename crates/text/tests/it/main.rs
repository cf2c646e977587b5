//! The crate as a gateway uses it, against what `make_reference.py` recorded from transformers.

mod decoding;
mod files;
mod reference;
mod split;
mod stop;
mod templates;
