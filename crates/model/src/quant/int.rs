//! Checks the tensors of an integer matrix against the schemes that its config declares.

use std::sync::Arc;

use safetensors::Dtype;

use super::{
    PackedFormat, PackedWeight, REMEDY,
    packed::{CodeLayout, Codes, GroupScales, PackedParts, ZeroPoints},
    targets::Targets,
};
use crate::{Result, checkpoint::Stored, config::Fields};

/// Kernels take inputs in runs of this many, which must have one scale.
const GROUP_MULTIPLE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct IntScheme {
    pub bits: u32,
    /// `None` is all the inputs.
    pub group: Option<usize>,
    pub symmetric: bool,
    /// Whether groups are made of scattered inputs, so that an index of groups is needed.
    pub reordered: bool,
}

impl IntScheme {
    /// Reads a width of 4 or 8 bits.
    pub fn read_bits(fields: &Fields, key: &str) -> Result<Option<u32>> {
        match fields.get(key)? {
            bits @ (None | Some(4 | 8)) => Ok(bits),
            Some(bits) => Err(fields.unsupported(format!("{bits}-bit integers (`{key}`)"), REMEDY)),
        }
    }

    /// Reads a group size, where -1 stands for all the inputs.
    pub fn read_group(fields: &Fields, key: &str) -> Result<Option<usize>> {
        if fields.get::<i64>(key)? == Some(-1) { Ok(None) } else { fields.size(key) }
    }
}

/// How one publisher stores an integer matrix.
pub(super) trait IntLayout {
    /// The width that a code of a scheme with `bits` is stored in.
    fn stored_bits(&self, bits: u32) -> u32 {
        bits
    }

    /// The type and shape of the codes' tensor, and their layout.
    fn codes(&self, shape: [usize; 2], bits: u32) -> (Dtype, [usize; 2], CodeLayout);

    /// The shape and the strides of the scales of `[outputs, groups]`.
    fn scales(&self, grid: [usize; 2]) -> (Vec<usize>, [usize; 2]);

    fn zero_points(&self, stored: &Stored, grid: [usize; 2], bits: u32) -> Result<ZeroPoints>;

    /// Whether the zero points in `stored` are those of a symmetric scheme.
    fn are_symmetric(&self, stored: &Stored, grid: [usize; 2], bits: u32) -> Result<bool> {
        Ok(self.zero_points(stored, grid, bits)?.are_symmetric(grid))
    }
}

/// The tensors of one matrix. An error stands for one that is absent, which some schemes allow.
pub(super) struct IntTensors<'a> {
    /// The name of its layer.
    pub module: &'a str,
    pub codes: Stored,
    pub scales: Stored,
    pub zero_points: Result<Stored>,
    /// The group of each input.
    pub group_index: Result<Stored>,
}

impl IntTensors<'_> {
    /// `shape` is `[outputs, inputs]`.
    pub fn read(
        self,
        layout: &impl IntLayout,
        schemes: &[(IntScheme, Targets)],
        shape: [usize; 2],
    ) -> Result<PackedWeight> {
        let [outputs, inputs] = shape;
        let Some(scheme) = self.closest(layout, schemes, shape) else {
            return Err(self.codes.invalid("holds integers, but the config declares none".into()));
        };
        let IntScheme { bits, symmetric, .. } = scheme;
        let group = self.group(scheme, inputs)?;
        let grid = [outputs, inputs / group];

        let (dtype, codes_shape, code_layout) = layout.codes(shape, bits);
        let bytes = self.codes.typed(dtype, &codes_shape)?;
        let codes = Codes { bytes, layout: code_layout, shape, bits };

        let (scales_shape, strides) = layout.scales(grid);
        let tensor = self.scales.tensor(&scales_shape)?;
        let scales = GroupScales { dtype: tensor.dtype.into(), bytes: tensor.array.bytes, strides };
        self.scales.refuse_scale(scales.unusable())?;

        let zero_points = match self.zero_points {
            Ok(stored) if symmetric => {
                if !layout.are_symmetric(&stored, grid, bits)? {
                    let problem = "holds zero points that the config's symmetric scheme rules \
                                   out; correct the config, or quantize the model again";
                    return Err(stored.invalid(problem.into()));
                }
                None
            }
            Err(_) if symmetric => None,
            stored => Some(layout.zero_points(&stored?, grid, bits)?),
        };
        let needs_order = scheme.reordered && group < inputs;
        let column_order = match self.group_index {
            Err(_) if !needs_order => None,
            stored => column_order(&stored?, inputs, group, needs_order)?,
        };
        let format = PackedFormat::Int { bits, group, symmetric };
        Ok(PackedParts { format, codes, scales, zero_points, row_scale: 1.0, column_order }.into())
    }

    /// The scheme that agrees with the tensors on most, by order of importance. If none agrees on
    /// everything, reading by this one names the likeliest fault. An absent tensor may have been
    /// lost, so in a tie the scheme that needs it wins, and the matrix is refused.
    fn closest(
        &self,
        layout: &impl IntLayout,
        schemes: &[(IntScheme, Targets)],
        shape @ [outputs, inputs]: [usize; 2],
    ) -> Option<IntScheme> {
        let agreement = |&(scheme, targets): &(IntScheme, &Targets)| {
            let grid = [outputs, inputs.div_ceil(scheme.group.unwrap_or(inputs))];
            let are_symmetric =
                |stored| layout.are_symmetric(stored, grid, scheme.bits).unwrap_or(false);
            (
                self.codes.shape() == layout.codes(shape, scheme.bits).1,
                self.scales.shape() == layout.scales(grid).0,
                targets.kind_for(self.module),
                scheme.symmetric == self.zero_points.as_ref().is_ok_and(are_symmetric),
                scheme.reordered,
            )
        };
        let mut stored = schemes.iter().map(|(scheme, targets)| {
            (IntScheme { bits: layout.stored_bits(scheme.bits), ..*scheme }, targets)
        });
        let closest = if schemes.len() == 1 { stored.next() } else { stored.max_by_key(agreement) };
        closest.map(|(scheme, _)| scheme)
    }

    fn group(&self, scheme: IntScheme, inputs: usize) -> Result<usize> {
        let group = scheme.group.map_or(inputs, |group| group.min(inputs));
        let what = if !inputs.is_multiple_of(group) {
            format!("a group size of {group}, which does not divide the {inputs} inputs of")
        } else if !group.is_multiple_of(GROUP_MULTIPLE) {
            format!("a group size of {group}, which is no multiple of {GROUP_MULTIPLE}, in")
        } else {
            return Ok(group);
        };
        Err(self.codes.unsupported(&what, "quantize the model with another group size"))
    }
}

/// The inputs, sorted by their groups. `None` if they are in that order already.
fn column_order(
    stored: &Stored,
    inputs: usize,
    group: usize,
    is_needed: bool,
) -> Result<Option<Arc<[u32]>>> {
    let index = stored.integers(inputs)?;
    // This is how `compressed-tensors` saves an index that it never filled in.
    if !is_needed && index.iter().all(|&x| x == -1) {
        return Ok(None);
    }
    let mut order: Vec<u32> = (0..inputs as u32).collect();
    order.sort_by_key(|&input| index[input as usize]);
    let is_in_place =
        |(column, &input): (usize, &u32)| index[input as usize] == (column / group) as i64;
    if !order.iter().enumerate().all(is_in_place) {
        return Err(stored.invalid(format!(
            "must put {group} inputs in each of the groups 0 to {}; quantize the model again",
            inputs / group - 1
        )));
    }
    Ok((!order.is_sorted()).then(|| order.into()))
}
