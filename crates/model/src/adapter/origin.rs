//! Which rows of which module a matrix is, so that an adapter's update can follow it through the
//! splits that families and shards make.

use std::{ops::Range, sync::Arc};

/// What precedes `layers.` in the names of a text model, alone or within a multimodal one.
const TEXT_MODEL: [&str; 4] = ["model", "language_model", "text_model", "backbone"];

#[derive(Clone, Debug)]
pub struct Origin {
    /// The key of its update in [`AdapterWeights`](baton_core::AdapterWeights).
    pub module: Arc<str>,
    /// Of the whole module: `[outputs, inputs]`.
    pub shape: [usize; 2],
    /// The module's rows that the matrix has, in its order.
    pub strides: Vec<Stride>,
    /// Whether the matrix is the transpose of those rows, which are then consecutive.
    pub is_transposed: bool,
}

/// The `len` rows `first`, `first + step`, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    pub first: usize,
    pub step: usize,
    pub len: usize,
}

impl Origin {
    /// `None` for a module that is not in a layer of the text model.
    pub(crate) fn whole(name: &str, shape: [usize; 2]) -> Option<Self> {
        let strides = vec![Stride { first: 0, step: 1, len: shape[0] }];
        Some(Self { module: module_name(name)?.into(), shape, strides, is_transposed: false })
    }

    /// That of these rows of the matrix, end to end.
    pub(crate) fn rows(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut strides = Vec::new();
        for rows in ranges {
            let mut start = 0;
            for &Stride { first, step, len } in &self.strides {
                let (from, to) = (rows.start.max(start), rows.end.min(start + len));
                if from < to {
                    let first = first + (from - start) * step;
                    strides.push(Stride { first, step, len: to - from });
                }
                start += len;
            }
        }
        Self { module: self.module.clone(), strides, ..*self }
    }

    /// For the whole of a module.
    pub(crate) fn every_second_row(&self, first: usize) -> Self {
        let strides = vec![Stride { first, step: 2, len: (self.shape[0] - first).div_ceil(2) }];
        Self { strides, ..self.clone() }
    }

    pub fn transposed(&self) -> Self {
        assert!(matches!(self.strides[..], [Stride { step: 1, .. }]), "the rows lie apart");
        Self { is_transposed: true, ..self.clone() }
    }
}

/// The one name of a module that checkpoints and versions of `transformers` call differently, such as
/// `layers.3.self_attn.q_proj` or `layers.3.experts.7.up_proj`.
pub(super) fn module_name(name: &str) -> Option<String> {
    let parts = Vec::from_iter(name.split('.').skip_while(|part| TEXT_MODEL.contains(part)));
    let ["layers", layer, rest @ ..] = &parts[..] else { return None };
    let rest = match *rest {
        [_, "experts", ref within @ ..] | ["experts", ref within @ ..] => {
            let renamed = within.iter().map(|&part| match part {
                "w1" => "gate_proj",
                "w3" => "up_proj",
                "w2" => "down_proj",
                other => other,
            });
            ["experts"].into_iter().chain(renamed).collect()
        }
        ["block_sparse_moe", "gate"] => vec!["mlp", "gate"],
        ["block_sparse_moe", "router", "layer"] => vec!["block_sparse_moe", "router"],
        _ => rest.to_vec(),
    };
    Some(format!("layers.{layer}.{}", rest.join(".")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_has_one_name() {
        for (name, want) in [
            ("model.layers.3.mlp.up_proj", Some("layers.3.mlp.up_proj")),
            ("model.language_model.layers.3.mlp.up_proj", Some("layers.3.mlp.up_proj")),
            ("language_model.model.layers.3.mlp.up_proj", Some("layers.3.mlp.up_proj")),
            ("model.layers.0.block_sparse_moe.experts.7.w3", Some("layers.0.experts.7.up_proj")),
            ("model.layers.0.mlp.experts", Some("layers.0.experts")),
            ("model.vision_tower.encoder.layers.0.mlp.up_proj", None),
            ("mtp.layers.0.mlp.up_proj", None),
            ("lm_head", None),
        ] {
            assert_eq!(module_name(name).as_deref(), want);
        }
    }
}
