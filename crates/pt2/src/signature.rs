//! Reads the types and sizes that a package's inputs were compiled for.
//!
//! A package that is given anything else computes nonsense or reads out of bounds. Its own checks
//! are off by default, and refuse a batch of one when they are on. But the package holds their C++
//! source, which is the only place where it states its inputs.

use anyhow::{Context, Result, ensure};
use fancy_regex::Regex;

use crate::DataType;

/// One input of a package.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub datatype: DataType,
    pub shape: Vec<Size>,
}

/// The sizes that one dimension may have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size {
    pub min: usize,
    pub max: usize,
    /// Unless this is empty, the package assumes that the size is that of one of these.
    pub equals: Vec<Axis>,
}

/// A dimension of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub input: usize,
    pub dimension: usize,
}

/// What the source says of one dimension.
#[derive(Clone, Copy, Default)]
struct Checks {
    exactly: Option<usize>,
    at_least: Option<usize>,
    at_most: Option<usize>,
    stride: Option<usize>,
    /// The code reads this size. It takes every other variable size to follow from those it reads.
    is_read: bool,
}

pub fn read(source: &str) -> Result<Vec<Parameter>> {
    let start = Regex::new(r"ConstantHandle (\w+) = ConstantHandle\(input_handles\[\d+\]\)")?;
    let (mut datatypes, mut inputs) = (Vec::new(), Vec::new());
    for found in start.captures_iter(source) {
        let found = found?;
        let (name, rest) = (&found[1], &source[found.get(0).map_or(0, |it| it.end())..]);
        let index = inputs.len();
        let before = format!("{name}_expected_dtype = aoti_torch_dtype_");
        let dtype = rest.split_once(&before).and_then(|(_, it)| Some(it.split_once('(')?.0));
        let dtype = dtype.unwrap_or("unknown");
        let datatype = DataType::from_torch_name(dtype);
        datatypes.push(datatype.with_context(|| format!("input {index} has the type {dtype}"))?);
        inputs.push(dimensions(name, rest)?);
        ensure!(
            is_contiguous(&inputs[index]),
            "it was exported with a sample of input {index} that is not contiguous; call \
             .contiguous() on the sample"
        );
    }
    let parameter = |(datatype, dimensions): (DataType, &Vec<Checks>)| {
        let sizes = dimensions.iter().enumerate().map(|(at, checks)| size(checks, at, &inputs));
        Parameter { datatype, shape: sizes.collect() }
    };
    Ok(datatypes.into_iter().zip(&inputs).map(parameter).collect())
}

fn dimensions(name: &str, source: &str) -> Result<Vec<Checks>> {
    let mut dimensions = Vec::new();
    let mut each = |pattern: &str, note: fn(&mut Checks, Option<usize>)| -> Result<()> {
        let pattern = pattern.replace("NAME", name).replace("AT", r"\[(?<at>\d+)\]");
        for found in Regex::new(&pattern.replace("VALUE", r"(?<value>\d+)"))?.captures_iter(source)
        {
            let found = found?;
            let number = |group| found.name(group).and_then(|it| it.as_str().parse().ok());
            let at: usize = number("at").context("an input has too many dimensions")?;
            dimensions.resize(dimensions.len().max(at + 1), Checks::default());
            note(&mut dimensions[at], number("value"));
        }
        Ok(())
    };
    each(r"if \(VALUE != NAME_sizeAT\)", |it, value| it.exactly = value)?;
    each(r"if \(NAME_sizeAT < VALUE\)", |it, value| it.at_least = value)?;
    each(r"if \(NAME_sizeAT > VALUE\)", |it, value| it.at_most = value)?;
    each(r"if \(VALUE != NAME_strideAT\)", |it, value| it.stride = value)?;
    each(r"int64_t \w+ = NAME_sizeAT;", |it, _| it.is_read = true)?;
    Ok(dimensions)
}

fn is_contiguous(dimensions: &[Checks]) -> bool {
    dimensions.iter().enumerate().all(|(at, checks)| {
        let stride: Option<usize> = dimensions[at + 1..].iter().map(|it| it.exactly).product();
        checks.exactly == Some(1) || checks.stride.is_none() || checks.stride == stride
    })
}

fn size(checks: &Checks, at: usize, inputs: &[Vec<Checks>]) -> Size {
    if let Some(size) = checks.exactly {
        return Size { min: size, max: size, equals: Vec::new() };
    }
    // A size that is not read, and has the bounds of one that is, is the same variable.
    let mut equals = Vec::new();
    if !checks.is_read && checks.at_least.is_some() {
        for (input, dimensions) in inputs.iter().enumerate() {
            for (dimension, other) in dimensions.iter().enumerate() {
                let bounds = |it: &Checks| (it.at_least, it.at_most);
                if other.is_read && bounds(other) == bounds(checks) {
                    equals.push(Axis { input, dimension });
                }
            }
        }
    }
    // Bounds do not tell a length from the batch size when neither has a maximum.
    if at > 0 && equals.iter().any(|axis| axis.dimension > 0) {
        equals.retain(|axis| axis.dimension > 0);
    }
    // torch states 2 for a size that was exported with a minimum of 1.
    let min = checks.at_least.filter(|&min| min > 2).unwrap_or(1);
    Size { min, max: checks.at_most.unwrap_or(usize::MAX), equals }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(name: &str, dtype: &str, checks: &str) -> String {
        format!(
            "ConstantHandle {name} = ConstantHandle(input_handles[0]);
            int32_t {name}_expected_dtype = aoti_torch_dtype_{dtype}(); {checks}"
        )
    }

    #[test]
    fn a_length_that_is_not_read_equals_the_one_that_is() {
        let open = |name| format!("if ({name}_size[0] < 2) if ({name}_size[1] < 2)");
        let text = source("ids", "int64", &open("ids"))
            + &source("mask", "bool", &open("mask"))
            + &source("sum", "bool", "if (3 != sum_size[0]) if (sum_size[1] < 4)")
            + "int64_t s0 = ids_size[0]; int64_t s1 = ids_size[1];";
        let parameters = read(&text).unwrap();
        assert_eq!(parameters[0].shape[1], Size { min: 1, max: usize::MAX, equals: vec![] });
        assert_eq!(parameters[1].datatype, DataType::Bool);
        assert_eq!(parameters[1].shape[1].equals, [Axis { input: 0, dimension: 1 }]);
        let sum = [(3, 3), (4, usize::MAX)].map(|(min, max)| Size { min, max, equals: vec![] });
        assert_eq!(parameters[2].shape, sum);
    }

    #[test]
    fn inputs_that_a_request_cannot_supply_are_refused() {
        let transposed = "if (2 != x_size[0]) if (3 != x_size[1]) if (1 != x_stride[0])";
        let error = read(&source("x", "float32", transposed)).unwrap_err();
        assert!(error.to_string().contains("input 0 that is not contiguous"), "{error}");
        let error = read(&source("x", "complex64", "")).unwrap_err();
        assert_eq!(error.to_string(), "input 0 has the type complex64");
    }
}
