//! What a step's images mean for the decoder: embeddings, positions and who sees whom.

use baton_model::{ImageSight, Mrope};

/// The default is that of a batch of text.
#[derive(Default)]
pub(crate) struct BatchImages<'a> {
    /// Each placeholder's index in the batch, with its features.
    pub features: Vec<(usize, &'a [f32])>,
    /// The time, row and column of every token, if they are not all its position.
    pub mrope: Option<(Mrope, Vec<[usize; 3]>)>,
    pub sight: ImageSight,
    /// Unless it is empty, for every token the end of its image, or else zero.
    pub image_ends: Vec<usize>,
}

impl BatchImages<'_> {
    /// Replaces the placeholders' rows of `embedded`.
    pub fn embed(&self, embedded: &mut [f32], hidden: usize) {
        for &(token, features) in &self.features {
            embedded[token * hidden..][..hidden]
                .copy_from_slice(&features[features.len() - hidden..]);
        }
    }

    /// Adds what a tower has for the stream that leaves `layer`, if anything.
    pub fn add_after(&self, layer: usize, residual: &mut [f32], hidden: usize) {
        for &(token, features) in &self.features {
            let Some(plane) = features[..features.len() - hidden].chunks(hidden).nth(layer) else {
                return;
            };
            residual[token * hidden..].iter_mut().zip(plane).for_each(|(x, added)| *x += added);
        }
    }

    /// The end of the positions that the batch's `token` sees from `position`, in a layer with or
    /// without a window.
    pub fn visible_end(&self, token: usize, position: usize, has_window: bool) -> usize {
        match self.sight {
            ImageSight::Causal => position + 1,
            ImageSight::WindowLayers if !has_window => position + 1,
            _ => self.image_ends[token].max(position + 1),
        }
    }
}
