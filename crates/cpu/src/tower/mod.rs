//! A vision tower, in float32. It has threads and weights of its own, so it can run beside the steps.

mod branches;
mod head;
mod patches;

use std::{
    slice,
    sync::{Mutex, PoisonError},
};

use baton_core::{ImageFeatures, ImageSupport, Tile};
use baton_engine::{DeviceError, EncodingSignals, ImageEncoder};
use baton_model::{TowerLayers, Vision};

use self::{branches::Branch, head::Head, patches::Patches};
use crate::{Machine, encoder::Encoder, scratch::Scratch};

pub(crate) struct Tower {
    machine: Mutex<Machine>,
    support: ImageSupport,
    patches: Patches,
    steps: Vec<Step>,
    /// The number of heads.
    planes: usize,
}

/// Encoding can be given up between two of these.
enum Step {
    Block(Encoder),
    Branch(Box<Branch>),
    Head(Head),
}

impl Tower {
    pub fn new(mut machine: Machine, vision: &Vision) -> Result<Self, DeviceError> {
        let (tower, mut steps) = (&vision.tower, Vec::new());
        let hidden = tower.embedding.outputs();
        for section in &tower.sections {
            match &section.layers {
                TowerLayers::Encoder(encoder) => {
                    for block in &encoder.blocks {
                        let alone = baton_model::Encoder { blocks: vec![block.clone()] };
                        steps.push(Step::Block(Encoder::new(&mut machine, &alone)?));
                    }
                }
                TowerLayers::Branches(branches) => {
                    for branch in branches {
                        steps.push(Step::Branch(Branch::new(&mut machine, branch, hidden)?.into()));
                    }
                }
            }
            steps.push(Step::Head(Head::new(&mut machine, &section.head, tower)?));
        }
        let patches = Patches::new(&mut machine, tower)?;
        let (support, planes) = (vision.support(), tower.sections.len());
        Ok(Self { machine: machine.into(), support, patches, steps, planes })
    }
}

impl ImageEncoder for Tower {
    fn support(&self) -> ImageSupport {
        self.support
    }

    fn encode(
        &self,
        tiles: &[Tile],
        signals: &EncodingSignals,
    ) -> Result<Option<ImageFeatures>, DeviceError> {
        let machine = &mut *self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut features, mut scratch) = (Vec::new(), Scratch::default());
        for tile in tiles {
            let cells = self.patches.cells(tile);
            let mut states = self.patches.embed(machine, tile, &cells);
            let (angles, all) = (self.patches.angles(&cells), 0..cells.len());
            let mut planes = Vec::with_capacity(self.planes);
            for step in &self.steps {
                if signals.is_cancelled() {
                    return Ok(None);
                }
                match step {
                    Step::Block(block) => block.forward(
                        machine,
                        &mut scratch,
                        &mut states,
                        slice::from_ref(&all),
                        |machine, heads, qkv| angles.rotate(machine, heads, qkv),
                    ),
                    Step::Branch(branch) => branch.add_to(machine, &angles, &mut states),
                    Step::Head(head) => planes.push(head.apply(machine, states.clone())),
                }
            }
            let tokens = cells.len() / self.patches.per_token();
            let width = planes[0].len() / tokens;
            for token in 0..tokens {
                planes.iter().for_each(|plane| features.extend(&plane[token * width..][..width]));
            }
        }
        features.shrink_to_fit();
        Ok(Some(ImageFeatures::F32(features.into())))
    }
}
