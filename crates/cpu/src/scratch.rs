//! Buffers that layers borrow, kept from step to step only to save allocating them.

#[derive(Default)]
pub(crate) struct Scratch(Vec<Vec<f32>>);

impl Scratch {
    /// It has any length, and holds anything.
    pub fn take(&mut self) -> Vec<f32> {
        self.0.pop().unwrap_or_default()
    }

    pub fn give_back(&mut self, buffer: Vec<f32>) {
        self.0.push(buffer);
    }

    pub fn fill_with_nan(&mut self) {
        self.0.iter_mut().for_each(|buffer| buffer.fill(f32::NAN));
    }
}
