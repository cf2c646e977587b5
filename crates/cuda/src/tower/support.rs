//! Which towers the GPU can run, and the memory of their weights.

use baton_model::{Activation, Model, Op, TowerLayers, Vision};

use crate::encoder::HEAD_DIM_MAX;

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
        let (ops, are_gated): (Vec<_>, _) = match &section.layers {
            TowerLayers::Encoder(encoder) => {
                (encoder.blocks.iter().map(|x| &x.op).collect(), false)
            }
            TowerLayers::Branches(all) => (all.iter().map(|x| &x.branch.op).collect(), true),
        };
        for op in ops {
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

/// The least that they take on the GPU.
pub fn weight_bytes(vision: &Vision) -> usize {
    vision
        .weights()
        .iter()
        .map(|x| x.size_bytes().min(2 * x.shape().iter().product::<usize>()))
        .sum()
}
