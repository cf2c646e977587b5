//! The residual streams that a forward pass keeps for a drafter.

#[derive(Default)]
pub(crate) struct Taps {
    /// Each stream as it enters the layer of that index, or the final norm.
    layers: Vec<usize>,
    /// For each of `layers`, a row for each token of the latest pass.
    streams: Vec<Vec<f32>>,
}

impl Taps {
    pub fn new(layers: &[usize]) -> Self {
        Self { layers: layers.to_vec(), streams: vec![Vec::new(); layers.len()] }
    }

    pub fn has(&self, layer: usize) -> bool {
        self.layers.contains(&layer)
    }

    pub fn offer(&mut self, layer: usize, residual: &[f32]) {
        if let Some(index) = self.layers.iter().position(|&tap| tap == layer) {
            residual.clone_into(&mut self.streams[index]);
        }
    }

    /// A row for each of `tokens` with its streams side by side.
    pub fn gather<'a>(&self, tokens: impl Iterator<Item = &'a u32>, width: usize) -> Vec<f32> {
        let mut rows = Vec::new();
        for &token in tokens {
            for stream in &self.streams {
                rows.extend(&stream[token as usize * width..][..width]);
            }
        }
        rows
    }

    pub fn fill_with_nan(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.fill(f32::NAN));
    }
}
