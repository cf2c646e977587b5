//! Widens matrices with zeros to the sizes that the kernels' 16-byte accesses need.

use baton_model::{Linear, Tensor};

/// In values.
pub const ALIGNMENT: usize = 8;

/// The outputs and the inputs come in `runs` of these lengths, such as heads. Each is padded to a
/// multiple of [`ALIGNMENT`].
pub fn padded(linear: &Linear, runs @ [output_run, input_run]: [usize; 2]) -> Linear {
    if runs.iter().all(|run| run.is_multiple_of(ALIGNMENT)) {
        return linear.clone();
    }
    let weights = pad_runs(&linear.weight.to_f32(), input_run, 1);
    let inputs = weights.len() / linear.outputs();
    let weights = pad_runs(&weights, output_run, inputs);
    let outputs = weights.len() / inputs;
    let bias =
        |bias: &Tensor| Tensor::from_f32(&pad_runs(&bias.to_f32(), output_run, 1), &[outputs]);
    let weight = Tensor::from_f32(&weights, &[outputs, inputs]);
    Linear { bias: linear.bias.as_ref().map(bias), ..weight.into() }
}

/// For runs of `run` rows of `width` values.
fn pad_runs(values: &[f32], run: usize, width: usize) -> Vec<f32> {
    let zeros = vec![0.0; (run.next_multiple_of(ALIGNMENT) - run) * width];
    Vec::from_iter(values.chunks(run * width).flat_map(|run| [run, &zeros])).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_is_followed_by_zeros() {
        let weight = Tensor::from_f32(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]);
        let linear = Linear { bias: Some(Tensor::from_f32(&[7.0, 8.0], &[2])), ..weight.into() };
        let Linear { weight, bias, .. } = padded(&linear, [1, 3]);
        let places = |values: Vec<f32>| {
            Vec::from_iter((0..values.len()).filter(|&index| values[index] != 0.0))
        };
        assert_eq!(weight.shape(), [16, 8]);
        assert_eq!(places(weight.to_f32()), [0, 1, 2, 64, 65, 66]);
        assert_eq!(places(bias.unwrap().to_f32()), [0, 8]);
    }
}
