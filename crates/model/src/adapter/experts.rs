//! Adapters of experts that `transformers` holds as one tensor for each projection, which PEFT trains
//! through `target_parameters`.
//!
//! PEFT wraps the experts' module once for each parameter, and saves no parameter's name. `lora_A` has
//! the rows of one expert after those of another, and the columns of `lora_B` take the experts in turn.

use std::{ops::Range, sync::Arc};

use baton_core::LowRank;

use super::{Factor, Reader, module_name};
use crate::Result;

/// In the order in which they are wrapped. No family has both of the first two.
const PARAMETERS: [&str; 3] = ["gate_up_proj", "up_proj", "down_proj"];
const WRAPPED: &str = ".base_layer";

pub(super) struct Stack<'a> {
    /// As the trained model names it.
    module: &'a str,
    /// As [`module_name`] does.
    name: String,
    /// How many other parameters were wrapped after this one.
    depth: usize,
}

impl<'a> Stack<'a> {
    pub fn named(wrapped: &'a str) -> Option<Self> {
        let module = wrapped.trim_end_matches(WRAPPED);
        let name = module_name(module).filter(|name| name.ends_with(".experts"))?;
        Some(Self { module, name, depth: (wrapped.len() - module.len()) / WRAPPED.len() })
    }
}

impl Reader<'_> {
    pub(super) fn add_stack(&mut self, stack: &Stack, a: &Factor, b: &Factor) -> Result<()> {
        let (Stack { module, name, depth }, shapes) = (stack, &self.targets.shapes);
        let key = |parameter: &str| format!("{module}.{parameter}");
        let mut wrapped = PARAMETERS.iter().filter(|it| self.config.targets_parameter(&key(it)));
        let Some(&parameter) = wrapped.nth_back(*depth) else {
            let remedy =
                "`target_parameters` may name the experts' gate_up_proj, up_proj and down_proj";
            return Err(self.unsupported(module, remedy));
        };
        let of = |expert: usize, projection: &str| format!("{name}.{expert}.{projection}");
        let shape_of = |expert, projection| shapes.get(of(expert, projection).as_str()).copied();
        let parts = match parameter {
            "gate_up_proj" if shape_of(0, parameter).is_none() => vec!["gate_proj", "up_proj"],
            whole => vec![whole],
        };
        let (key, count) = (key(parameter), (0..).map_while(|at| shape_of(at, parts[0])).count());
        let Some([width, inputs]) = shape_of(0, parts[0]) else {
            return Err(self.misfit(format!("the model has no `{key}`")));
        };
        let (rank, _) = self.config.rank_and_scale(&key);
        if a.rows.is_multiple_of(rank) && a.rows / rank != count {
            let found = a.rows / rank;
            return Err(self.misfit(format!("`{key}` has {found} experts, and the model {count}")));
        }
        let (rank, scale) = self.rank_and_scale(&key, [a, b], count)?;
        let (shape, found) = ([parts.len() * width, inputs], [b.rows, a.columns]);
        // Only a square matrix leaves open which side is the input. gpt-oss stores its experts
        // transposed, so they were always taken the right way round.
        let is_turned = match shape[0] == shape[1] {
            true => self.config.predates_turned_experts && shape_of(0, PARAMETERS[0]).is_none(),
            false => found != shape,
        };
        if found != if is_turned { [shape[1], shape[0]] } else { shape } {
            return Err(self.other_shape(&key, found, shape));
        }
        for expert in 0..count {
            let of_a: Arc<[f32]> = a.values[expert * rank * a.columns..][..rank * a.columns].into();
            let of_b = b.columns((expert..b.columns).step_by(count));
            let (a, b) = if is_turned { (of_b, of_a) } else { (of_a, of_b) };
            for (index, part) in parts.iter().enumerate() {
                let b = of_each_row(&b, shape[0], index * width..(index + 1) * width);
                self.insert(&of(expert, part), LowRank { rank, scale, a: a.clone(), b })?;
            }
        }
        Ok(())
    }
}

fn of_each_row(values: &[f32], width: usize, columns: Range<usize>) -> Arc<[f32]> {
    values.chunks(width).flat_map(|row| &row[columns.clone()]).copied().collect()
}
