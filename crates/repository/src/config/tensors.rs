//! The names, types and shapes of a model's tensors.

use anyhow::{Context, Result, ensure};
use baton_proto::inference::{self, ModelTensorReshape};
use baton_pt2::DataType;

/// In a shape, this stands for any size.
const VARIABLE: i64 = -1;

/// A tensor as clients see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMetadata {
    pub name: String,
    pub datatype: DataType,
    /// With the batch dimension. -1 stands for any size.
    pub shape: Vec<i64>,
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    pub metadata: TensorMetadata,
    /// The shape that the package sees, which `reshape` may make another than the clients'.
    pub package_shape: Vec<i64>,
    is_batched: bool,
}

impl TensorSpec {
    pub fn new(
        name: &str,
        datatype: inference::DataType,
        dims: &[i64],
        is_batched: bool,
    ) -> Result<Self> {
        ensure!(!name.is_empty(), "a tensor has no name");
        ensure!(datatype != inference::DataType::TypeInvalid, "{name} has no data_type");
        let type_name = datatype.as_str_name();
        let datatype = DataType::from_name(type_name.trim_start_matches("TYPE_"));
        let datatype = datatype
            .with_context(|| format!("{name} has {type_name}, which a package cannot have"))?;
        let shape = whole_shape(name, dims, is_batched)?;
        let metadata = TensorMetadata { name: name.into(), datatype, shape: shape.clone() };
        Ok(Self { metadata, package_shape: shape, is_batched })
    }

    pub fn reshaped(mut self, reshape: &Option<ModelTensorReshape>) -> Result<Self> {
        if let Some(reshape) = reshape {
            self.package_shape = whole_shape(self.name(), &reshape.shape, self.is_batched)?;
            // Each variable size stays as it is, so the fixed sizes between them must agree.
            let elements = |shape: &[i64]| -> Vec<_> {
                let product =
                    |run: &[i64]| run.iter().try_fold(1_i64, |all, &it| all.checked_mul(it));
                shape.split(|&size| size == VARIABLE).map(product).collect()
            };
            let is_same = elements(&self.metadata.shape) == elements(&self.package_shape);
            ensure!(is_same, "the reshape of {} has other elements than its dims", self.name());
        }
        Ok(self)
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn datatype(&self) -> DataType {
        self.metadata.datatype
    }

    /// The package's shape for a client's, if that fits.
    pub fn to_package(&self, shape: &[usize]) -> Option<Vec<usize>> {
        convert(shape, &self.metadata.shape, &self.package_shape)
    }

    /// The client's shape for a package's, if that fits.
    pub fn to_client(&self, shape: &[usize]) -> Option<Vec<usize>> {
        convert(shape, &self.package_shape, &self.metadata.shape)
    }
}

fn whole_shape(name: &str, dims: &[i64], is_batched: bool) -> Result<Vec<i64>> {
    let is_valid = dims.iter().all(|&size| size > 0 || size == VARIABLE);
    ensure!(is_valid, "{name} has the sizes {dims:?}; each must be positive or -1");
    Ok(is_batched.then_some(VARIABLE).into_iter().chain(dims.iter().copied()).collect())
}

/// If `shape` fits `from`, puts the sizes that are variable there into `to`.
fn convert(shape: &[usize], from: &[i64], to: &[i64]) -> Option<Vec<usize>> {
    let pairs = || shape.iter().zip(from);
    let fits = pairs().all(|(&size, &wanted)| wanted == VARIABLE || size == wanted as usize);
    if shape.len() != from.len() || !fits {
        return None;
    }
    let mut variable = pairs().filter(|(_, wanted)| **wanted == VARIABLE).map(|(&size, _)| size);
    to.iter().map(|&size| usize::try_from(size).ok().or_else(|| variable.next())).collect()
}
