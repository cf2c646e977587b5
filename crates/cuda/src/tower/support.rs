//! Which towers the GPU can run, and the memory that they need.

use baton_model::{Activation, Model, Op, TowerLayers, Vision, Weight};

use crate::{encoder::HEAD_DIM_MAX, runtime::KernelSet};

/// The model's, if the GPU can run its tower, or else why not.
pub fn vision_of(model: &Model) -> Result<Option<&Vision>, String> {
    model.vision.as_ref().map(|vision| check(vision).map(|()| vision)).transpose()
}

/// Says why the GPU cannot run the tower, if it cannot. Every published one passes.
fn check(Vision { tower, .. }: &Vision) -> Result<(), String> {
    let multiple = |name: &str, size: usize, unit: usize| match size.is_multiple_of(unit) {
        true => Ok(()),
        false => {
            Err(format!("the tower's {name} is {size}, and the GPU needs a multiple of {unit}"))
        }
    };
    multiple("width", tower.embedding.outputs(), 8)?;
    let head_unit = if tower.rope.is_some() { 8 } else { 1 };
    for section in &tower.sections {
        let are_gated = matches!(section.layers, TowerLayers::Branches(_));
        for op in ops(&section.layers) {
            match op {
                Op::Attention(attention) if attention.head_dim > HEAD_DIM_MAX => {
                    return Err(format!("the GPU takes a tower's heads of up to {HEAD_DIM_MAX}"));
                }
                Op::Attention(attention) => multiple("head size", attention.head_dim, head_unit)?,
                Op::Mlp(mlp) if are_gated && mlp.activation == Activation::Gelu => {
                    return Err("the GPU gates a tower's MLP only with gelu_pytorch_tanh".into());
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Of one tile, for a decoder of this `context`. On portable kernels a matmul's bits may follow from its
/// largest size, which must therefore be the same for any context.
pub fn tokens_max(vision: &Vision, kernel_set: KernelSet, context: usize) -> usize {
    match kernel_set {
        KernelSet::Hopper => vision.tile_tokens_max().min(context),
        KernelSet::Portable => vision.tile_tokens_max(),
    }
}

/// Its weights and the largest parts of its scratch memory, for a decoder of this width and context.
pub fn least_bytes(
    vision: &Vision,
    kernel_set: KernelSet,
    [decoder_width, context]: [usize; 2],
) -> usize {
    let (tower, hidden) = (&vision.tower, vision.tower.embedding.outputs());
    let values = |weight: &Weight| weight.shape().iter().product::<usize>();
    let weights: usize = vision.weights().iter().map(|x| x.size_bytes().min(2 * values(x))).sum();
    // A block has its input, its inner values and its output beside the states.
    let block_width = |op: &Op| match op {
        Op::Attention(attention) => 2 * hidden + 3 * attention.q.outputs(),
        Op::Mlp(mlp) => 2 * hidden + mlp.up.outputs(),
        _ => 0,
    };
    let widths = tower.sections.iter().flat_map(|section| ops(&section.layers)).map(block_width);
    let width = hidden + widths.fold(tower.embedding.inputs(), usize::max);
    let token_values = tower.merge * tower.merge * width + tower.sections.len() * decoder_width;
    weights + 2 * tokens_max(vision, kernel_set, context) * token_values
}

fn ops(layers: &TowerLayers) -> Vec<&Op> {
    match layers {
        TowerLayers::Encoder(encoder) => encoder.blocks.iter().map(|block| &block.op).collect(),
        TowerLayers::Branches(all) => all.iter().map(|each| &each.branch.op).collect(),
    }
}
