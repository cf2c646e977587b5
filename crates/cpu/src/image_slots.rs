//! Places a step's images in its batch, and keeps what they do to each slot's positions.

use std::ops::Range;

use baton_core::{PlacedImage, RowInput, StepPlan};
use baton_model::{ImageSight, ImageTokens};

use crate::batch::Batch;

/// By how much images have held back the positions of each slot's decodes.
pub(crate) struct ImageSlots {
    tokens: ImageTokens,
    /// The width of a placeholder's features.
    width: usize,
    shifts: Vec<u32>,
}

impl ImageSlots {
    pub fn new(tokens: ImageTokens, hidden_size: usize, slots: u32) -> Self {
        Self { tokens, width: tokens.planes * hidden_size, shifts: vec![0; slots as usize] }
    }

    /// Fills in `batch.images`. The batch must be that of `plan`.
    pub fn advance<'a>(
        &mut self,
        plan: &'a StepPlan,
        batch: &mut Batch<'a>,
    ) -> Result<(), &'static str> {
        let ImageTokens { sight, mrope, .. } = self.tokens;
        let positions = Vec::from_iter(batch.positions());
        let mut coordinates = Vec::from_iter(positions.iter().map(|&position| [position; 3]));
        let (mut first, mut is_plain) = (0, plan.images.is_empty());
        if !is_plain && sight != ImageSight::Causal {
            (batch.images.sight, batch.images.image_ends) = (sight, vec![0; positions.len()]);
        }
        for (index, row) in plan.rows.iter().enumerate() {
            let (slot, tokens) =
                (row.slot.0 as usize, first..first + row.input.num_tokens() as usize);
            let images = plan.images.iter().find(|x| x.row == index).map_or(&[][..], |x| &x.images);
            if let RowInput::Chunk { start, .. } = row.input {
                for image in images {
                    self.feed(image, start..row.input.end_max(), first, batch)?;
                }
                self.shifts[slot] = images.iter().map(|image| self.shift(image)).sum();
                tokens.for_each(|at| {
                    coordinates[at] = self.coordinates(images, positions[at] as u32)
                });
            } else {
                is_plain &= self.shifts[slot] == 0;
                tokens.for_each(|at| {
                    coordinates[at] = [positions[at] - self.shifts[slot] as usize; 3]
                });
            }
            first += row.input.num_tokens() as usize;
        }
        batch.images.mrope = mrope.filter(|_| !is_plain).map(|mrope| (mrope, coordinates));
        Ok(())
    }

    /// Takes in the part of `image` that lies in `chunk`, whose tokens are the batch's from `first`.
    fn feed<'a>(
        &self,
        image: &'a PlacedImage,
        chunk: Range<u32>,
        first: usize,
        batch: &mut Batch<'a>,
    ) -> Result<(), &'static str> {
        let shared = image.span.start.max(chunk.start)..image.span.end.min(chunk.end);
        if shared.is_empty() {
            return Ok(());
        }
        if self.tokens.sight != ImageSight::Causal && shared != image.span {
            return Err("a chunk splits an image whose tokens see each other");
        }
        let features = image.features.as_ref().ok_or("an image has no features")?;
        let mut rows = features.0.chunks_exact(self.width).skip(image.fed as usize);
        for at in shared.map(|position| first + (position - chunk.start) as usize) {
            if batch.tokens[at] == self.tokens.placeholder {
                batch.tokens[at] = self.tokens.padding;
                batch
                    .images
                    .features
                    .push((at, rows.next().ok_or("an image has too few features")?));
            }
            if let Some(end) = batch.images.image_ends.get_mut(at) {
                *end = image.span.end as usize;
            }
        }
        Ok(())
    }

    fn columns(&self, image: &PlacedImage) -> u32 {
        (image.width / self.tokens.side).max(1)
    }

    /// How many fewer positions than tokens an image takes.
    fn shift(&self, image: &PlacedImage) -> u32 {
        let (tokens, columns) = (image.span.end - image.span.start, self.columns(image));
        if self.tokens.mrope.is_some() {
            tokens.saturating_sub(columns.max(tokens / columns))
        } else {
            0
        }
    }

    fn coordinates(&self, images: &[PlacedImage], position: u32) -> [usize; 3] {
        let earlier = images.iter().filter(|image| image.span.end <= position);
        let shift: u32 = earlier.map(|image| self.shift(image)).sum();
        let (time, row, column) = match images.iter().find(|image| image.span.contains(&position)) {
            Some(image) => {
                let (index, columns) = (position - image.span.start, self.columns(image));
                (image.span.start - shift, index / columns, index % columns)
            }
            None => (position - shift, 0, 0),
        };
        [time, time + row, time + column].map(|x| x as usize)
    }
}
