//! Single elements of any of KServe's datatypes, to and from a tensor's raw form.

use std::iter;

use baton_proto::inference::InferTensorContents;
use half::{bf16, f16};
use tonic::Status;

use super::invalid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element<'a> {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Bytes(&'a [u8]),
}

/// How a datatype's elements are stored. An integer has so many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Bool,
    Signed(usize),
    Unsigned(usize),
    Fp16,
    Bf16,
    Fp32,
    Fp64,
    Bytes,
}

impl Format {
    pub fn of(datatype: &str) -> Result<Self, Status> {
        Ok(match datatype {
            "BOOL" => Self::Bool,
            "INT8" => Self::Signed(1),
            "INT16" => Self::Signed(2),
            "INT32" => Self::Signed(4),
            "INT64" => Self::Signed(8),
            "UINT8" => Self::Unsigned(1),
            "UINT16" => Self::Unsigned(2),
            "UINT32" => Self::Unsigned(4),
            "UINT64" => Self::Unsigned(8),
            "FP16" => Self::Fp16,
            "BF16" => Self::Bf16,
            "FP32" => Self::Fp32,
            "FP64" => Self::Fp64,
            "BYTES" => Self::Bytes,
            _ => return Err(invalid(format!("{datatype:?} is no datatype; use one such as FP32"))),
        })
    }

    /// `None` if the element is of another kind, or out of the format's range.
    pub fn push(self, element: Element<'_>, raw: &mut Vec<u8>) -> Option<()> {
        match (self, element) {
            (Self::Bool, Element::Bool(value)) => raw.push(value.into()),
            (Self::Signed(size) | Self::Unsigned(size), Element::Integer(value)) => {
                let bytes = &value.to_le_bytes()[..size];
                (self.integer(bytes) == value).then(|| raw.extend(bytes))?;
            }
            (_, Element::Integer(value)) => self.push(Element::Float(value as f64), raw)?,
            (_, Element::Float(value)) => {
                let start = raw.len();
                match self {
                    Self::Fp16 => raw.extend(f16::from_f64(value).to_le_bytes()),
                    Self::Bf16 => raw.extend(bf16::from_f64(value).to_le_bytes()),
                    Self::Fp32 => raw.extend((value as f32).to_le_bytes()),
                    Self::Fp64 => raw.extend(value.to_le_bytes()),
                    _ => return None,
                }
                let stored = self.take(&mut &raw[start..]);
                let is_infinite = matches!(stored, Some(Element::Float(it)) if it.is_infinite());
                (is_infinite == value.is_infinite()).then_some(())?;
            }
            (Self::Bytes, Element::Bytes(bytes)) => {
                raw.extend((bytes.len() as u32).to_le_bytes());
                raw.extend(bytes);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn elements(self, mut raw: &[u8]) -> impl Iterator<Item = Element<'_>> {
        iter::from_fn(move || self.take(&mut raw))
    }

    /// The raw form of numbers that came as a tensor's `contents`.
    pub fn raw(self, contents: &InferTensorContents) -> Option<Vec<u8>> {
        fn integers<T: Copy + Into<i128>>(all: &[T]) -> impl Iterator<Item = Element<'_>> {
            all.iter().map(|&it| Element::Integer(it.into()))
        }
        let (it, mut raw) = (contents, Vec::new());
        let push = |element| self.push(element, &mut raw);
        match self {
            Self::Bool => it.bool_contents.iter().copied().map(Element::Bool).try_for_each(push),
            Self::Signed(8) => integers(&it.int64_contents).try_for_each(push),
            Self::Signed(_) => integers(&it.int_contents).try_for_each(push),
            Self::Unsigned(8) => integers(&it.uint64_contents).try_for_each(push),
            Self::Unsigned(_) => integers(&it.uint_contents).try_for_each(push),
            Self::Fp32 => {
                return Some(it.fp32_contents.iter().flat_map(|x| x.to_le_bytes()).collect());
            }
            Self::Fp64 => {
                return Some(it.fp64_contents.iter().flat_map(|x| x.to_le_bytes()).collect());
            }
            Self::Fp16 | Self::Bf16 | Self::Bytes => None,
        }?;
        Some(raw)
    }

    fn take<'a>(self, raw: &mut &'a [u8]) -> Option<Element<'a>> {
        Some(match self {
            Self::Bool => Element::Bool(array(raw)? != [0]),
            Self::Signed(size) | Self::Unsigned(size) => {
                Element::Integer(self.integer(raw.split_off(..size)?))
            }
            Self::Fp16 => Element::Float(f16::from_le_bytes(array(raw)?).into()),
            Self::Bf16 => Element::Float(bf16::from_le_bytes(array(raw)?).into()),
            Self::Fp32 => Element::Float(f32::from_le_bytes(array(raw)?).into()),
            Self::Fp64 => Element::Float(f64::from_le_bytes(array(raw)?)),
            Self::Bytes => {
                let length = u32::from_le_bytes(array(raw)?) as usize;
                Element::Bytes(raw.split_off(..length)?)
            }
        })
    }

    fn integer(self, bytes: &[u8]) -> i128 {
        let is_negative = matches!(self, Self::Signed(_)) && bytes[bytes.len() - 1] >= 0x80;
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..bytes.len()].copy_from_slice(bytes);
        i128::from_le_bytes(wide)
    }
}

fn array<const N: usize>(raw: &mut &[u8]) -> Option<[u8; N]> {
    raw.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::Element::{Bool, Bytes, Float, Integer};
    use super::*;

    #[test]
    fn an_element_is_stored_exactly_or_refused() {
        for (datatype, element, want) in [
            ("BOOL", Bool(true), Some(&[1][..])),
            ("BOOL", Integer(1), None),
            ("INT8", Integer(-128), Some(&[0x80])),
            ("INT8", Integer(128), None),
            ("INT32", Float(1.0), None),
            ("UINT16", Integer(0xff01), Some(&[1, 0xff])),
            ("UINT64", Integer(u64::MAX.into()), Some(&[0xff; 8])),
            ("UINT64", Integer(-1), None),
            ("FP16", Float(-2.0), Some(&[0, 0xc0])),
            ("FP16", Float(1e5), None),
            ("BF16", Float(1.0), Some(&[0x80, 0x3f])),
            ("FP32", Float(0.5), Some(&[0, 0, 0, 0x3f])),
            ("FP32", Float(1e39), None),
            ("BYTES", Bytes(b"hi"), Some(b"\x02\0\0\0hi")),
            ("BYTES", Integer(1), None),
        ] {
            let (format, mut raw) = (Format::of(datatype).unwrap(), Vec::new());
            let stored = format.push(element, &mut raw).map(|()| &raw[..]);
            assert_eq!(stored, want, "{datatype} {element:?}");
            if let Some(raw) = stored {
                assert_eq!(Vec::from_iter(format.elements(raw)), [element]);
            }
        }
    }
}
