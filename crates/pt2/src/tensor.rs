//! Tensors in host memory.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DataType {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Bf16,
    Fp32,
    Fp64,
}

/// In the order of the enum: KServe's name, the bytes of an element, and torch's name and number.
/// The numbers never change, because saved models hold them.
const DATA_TYPES: [(DataType, &str, usize, &str, i32); 13] = [
    (DataType::Bool, "BOOL", 1, "bool", 11),
    (DataType::Uint8, "UINT8", 1, "uint8", 0),
    (DataType::Uint16, "UINT16", 2, "uint16", 27),
    (DataType::Uint32, "UINT32", 4, "uint32", 28),
    (DataType::Uint64, "UINT64", 8, "uint64", 29),
    (DataType::Int8, "INT8", 1, "int8", 1),
    (DataType::Int16, "INT16", 2, "int16", 2),
    (DataType::Int32, "INT32", 4, "int32", 3),
    (DataType::Int64, "INT64", 8, "int64", 4),
    (DataType::Fp16, "FP16", 2, "float16", 5),
    (DataType::Bf16, "BF16", 2, "bfloat16", 15),
    (DataType::Fp32, "FP32", 4, "float32", 6),
    (DataType::Fp64, "FP64", 8, "float64", 7),
];

impl DataType {
    /// From KServe's name, such as `FP32`.
    pub fn from_name(name: &str) -> Option<Self> {
        DATA_TYPES.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        DATA_TYPES[self as usize].1
    }

    pub fn element_bytes(self) -> usize {
        DATA_TYPES[self as usize].2
    }

    pub(crate) fn from_torch_name(name: &str) -> Option<Self> {
        DATA_TYPES.iter().find(|row| row.3 == name).map(|row| row.0)
    }

    pub(crate) fn from_scalar_type(number: i32) -> Option<Self> {
        DATA_TYPES.iter().find(|row| row.4 == number).map(|row| row.0)
    }

    pub(crate) fn scalar_type(self) -> i32 {
        DATA_TYPES[self as usize].4
    }

    /// The bytes of a tensor with this shape, unless that overflows.
    pub fn tensor_bytes(self, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(self.element_bytes(), |bytes, &size| bytes.checked_mul(size))
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub datatype: DataType,
    pub shape: Vec<usize>,
    /// Row-major and little-endian.
    pub data: Bytes,
}
