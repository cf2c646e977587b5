//! The sizes that an image is given. The floating-point steps and roundings are those of
//! `transformers`, since one pixel can change the count of tokens. A size is `[width, height]`.

use serde::{Deserialize, Serialize};

/// Qwen's processor refuses more.
const ASPECT_RATIO_MAX: f64 = 200.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// The longer side becomes `longest_edge`. Square tiles, if `split`, precede the whole image
    /// squeezed into one (SmolVLM).
    Tiled { longest_edge: u32, tile: u32, split: bool },
    /// The size is kept, up to whole tokens, while the area is within bounds (Qwen).
    Native { min_pixels: u32, max_pixels: u32 },
    /// Every image is squeezed into one size (Gemma 3).
    Fixed { side: u32 },
    /// The shape is kept, at the largest size that has at most so many tokens (Gemma 4).
    Budget { tokens: u32 },
}

pub(crate) struct Plan {
    /// The sizes that the image passes through. The last is cut into the grid.
    pub steps: Vec<[u32; 2]>,
    /// Columns and rows of tiles; zero if there is only the whole image.
    pub grid: [u32; 2],
    /// The size of the whole image at the end, and of each tile.
    pub whole: [u32; 2],
}

impl Layout {
    pub(crate) fn plan(self, size: [u32; 2], token_side: u32) -> Result<Plan, String> {
        let [width, height] = size;
        if width == 0 || height == 0 {
            return Err(format!("is {width}x{height}, and so has no pixels"));
        }
        let ratio = f64::from(width.max(height)) / f64::from(width.min(height));
        let whole = match self {
            Self::Tiled { longest_edge, tile, split } => {
                return Ok(tiled(size, longest_edge, tile, split));
            }
            Self::Native { .. } if ratio > ASPECT_RATIO_MAX => {
                return Err(format!(
                    "is {width}x{height}, but this model takes no side that is more than \
                     {ASPECT_RATIO_MAX} times the other; crop it"
                ));
            }
            Self::Native { min_pixels, max_pixels } => {
                native(size, token_side.into(), min_pixels.into(), max_pixels.into())
            }
            Self::Fixed { side } => [side; 2],
            Self::Budget { tokens } => {
                let area = f64::from(tokens) * f64::from(token_side).powi(2);
                let factor = (area / (f64::from(width) * f64::from(height))).sqrt();
                let along = (ratio as u32).min(tokens);
                let cells = size.map(|x| (factor * f64::from(x) / f64::from(token_side)) as u32);
                match cells {
                    [_, 0] => [along, 1],
                    [0, _] => [1, along],
                    _ => cells,
                }
                .map(|cells| cells * token_side)
            }
        };
        Ok(Plan { steps: Vec::new(), grid: [0; 2], whole })
    }
}

fn tiled(size: [u32; 2], longest_edge: u32, tile: u32, split: bool) -> Plan {
    let even = |side: u32| side.next_multiple_of(2).max(1);
    let scaled = with_longer_side(size, longest_edge, even);
    let mut plan = Plan { steps: vec![scaled], grid: [0; 2], whole: [tile; 2] };
    if split {
        let whole_tiles = |side: u32| side.max(1).next_multiple_of(tile);
        let covered = with_longer_side(scaled, whole_tiles(longest_edge), whole_tiles);
        plan.steps.push(covered);
        if covered != plan.whole {
            plan.grid = covered.map(|side| side / tile);
        }
    }
    plan
}

fn with_longer_side([width, height]: [u32; 2], side: u32, round: impl Fn(u32) -> u32) -> [u32; 2] {
    let aspect = f64::from(width) / f64::from(height);
    if width >= height {
        [side, round((f64::from(side) / aspect) as u32)]
    } else {
        [round((f64::from(side) * aspect) as u32), side]
    }
}

/// Rounding can take a size past `max_pixels`: a small image's sides are rounded up, and so is the
/// short side of a very long one, to one token.
pub(crate) fn native_tokens_max(unit: u32, min_pixels: u32, max_pixels: u32) -> u32 {
    let [least, most] = [min_pixels, max_pixels].map(|x| f64::from(x) / f64::from(unit).powi(2));
    let long_side = |tokens: f64| (tokens * ASPECT_RATIO_MAX).sqrt();
    let grown = (long_side(least) + 1.0) * (least / long_side(least) + 1.0);
    most.max(long_side(most)).max(grown).ceil() as u32
}

fn native(size: [u32; 2], unit: f64, min_pixels: f64, max_pixels: f64) -> [u32; 2] {
    let size = size.map(f64::from);
    let (area, mut cells) = (size[0] * size[1], size.map(|x| (x / unit).round_ties_even()));
    let rounded_area = cells[0] * cells[1] * unit * unit;
    if rounded_area > max_pixels {
        cells = size.map(|x| (x / (area / max_pixels).sqrt() / unit).floor());
    } else if rounded_area < min_pixels {
        cells = size.map(|x| (x * (min_pixels / area).sqrt() / unit).ceil());
    }
    cells.map(|cells| (cells.max(1.0) * unit) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_native_size_has_more_tokens_than_the_bound() {
        for (unit, min_pixels, max_pixels) in
            [(8, 256, 4096), (8, 4096, 4096), (32, 1 << 16, 1 << 24)]
        {
            let layout = Layout::Native { min_pixels, max_pixels };
            let sides = || (1..100).chain((100..9000).step_by(53));
            let sizes = sides().flat_map(|width| sides().map(move |height| [width, height]));
            let plans = sizes.filter_map(|size| layout.plan(size, unit).ok());
            let most = plans.map(|plan| plan.whole[0] / unit * (plan.whole[1] / unit)).max();
            let bound = native_tokens_max(unit, min_pixels, max_pixels);
            assert!(most.is_some_and(|most| most <= bound && bound < 2 * most), "{most:?} {bound}");
        }
    }
}
