//! Brings a step's images to the device: what they do to each token, and the placeholders' features.

use baton_core::ImageFeatures;
use baton_model::StepImages;

use crate::{
    CudaError,
    error::Result,
    runtime::{
        Address, Asleep, Buffer, Pinned, Stream,
        kernels::{NONE, step::ImageToken},
    },
};

/// One for each token of the step, or none. Placeholders take the rows of [`Features`] in order.
pub(super) fn image_tokens(StepImages { runs, places }: &StepImages) -> Vec<ImageToken> {
    let tokens = places.iter().map(|place| ImageToken {
        feature_row: NONE,
        lags: place.lags,
        image_end: place.image_end,
    });
    let mut tokens: Vec<_> = tokens.collect();
    for (token, row) in runs.iter().flat_map(|run| run.tokens.clone()).zip(0..) {
        tokens[token].feature_row = row;
    }
    tokens
}

/// `[placeholders, planes, hidden]` bf16, for the step that is to run next.
pub struct Features {
    rows: Buffer,
    planes: usize,
    hidden: usize,
}

impl Features {
    pub(super) fn new(stream: &Stream, [tokens, planes, hidden]: [usize; 3]) -> Result<Self> {
        let rows = Buffer::sleeping_as(stream.gpu(), 2 * tokens * planes * hidden, Asleep::Zeroed)?;
        Ok(Self { rows, planes, hidden })
    }

    /// The first placeholder's row of one plane.
    pub fn plane(&self, plane: usize) -> Address {
        self.rows.address().offset(2 * plane * self.hidden)
    }

    /// The plane that takes the place of the placeholders' embeddings.
    pub fn embeddings(&self) -> Address {
        self.plane(self.planes - 1)
    }

    /// The values from one placeholder's row to the next.
    pub fn stride(&self) -> u32 {
        (self.planes * self.hidden) as u32
    }

    /// Starts copying a step's features by way of `staged`. If they do not fit it grows, which waits for
    /// the device.
    pub(super) fn send(
        &self,
        stream: &Stream,
        StepImages { runs, .. }: &StepImages,
        staged: &mut Option<Pinned>,
    ) -> Result<()> {
        let words = runs.iter().map(|run| run.values.len()).sum::<usize>() / 2;
        if words == 0 {
            return Ok(());
        }
        let staged = match staged {
            Some(staged) if staged.words().len() >= words => staged,
            _ => {
                let room = words.next_power_of_two().min(self.rows.bytes() / 4);
                staged.insert(Pinned::new(stream.gpu(), room)?)
            }
        };
        let mut rest: &mut [u16] = bytemuck::cast_slice_mut(staged.words_mut());
        for run in runs {
            let ImageFeatures::Bf16(values) = run.features else {
                return Err(CudaError::Plan("an image's features are not in bf16"));
            };
            let own;
            (own, rest) = rest.split_at_mut(run.values.len());
            own.copy_from_slice(&values[run.values.clone()]);
        }
        staged.send(stream, 0..4 * words, &self.rows, 0)
    }
}
