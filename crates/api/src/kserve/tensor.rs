//! A tensor's elements, to and from their two encodings on the wire.

use baton_proto::inference::{DataType, InferTensorContents};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datatype {
    Bool,
    Int32,
    Uint32,
    Fp32,
    Bytes,
}

impl Datatype {
    /// As requests and metadata spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "BOOL",
            Self::Int32 => "INT32",
            Self::Uint32 => "UINT32",
            Self::Fp32 => "FP32",
            Self::Bytes => "BYTES",
        }
    }

    /// As a configuration numbers it.
    pub fn code(self) -> i32 {
        match self {
            Self::Bool => DataType::TypeBool,
            Self::Int32 => DataType::TypeInt32,
            Self::Uint32 => DataType::TypeUint32,
            Self::Fp32 => DataType::TypeFp32,
            Self::Bytes => DataType::TypeString,
        }
        .into()
    }

    pub fn count(self, contents: &InferTensorContents) -> usize {
        match self {
            Self::Bool => contents.bool_contents.len(),
            Self::Int32 => contents.int_contents.len(),
            Self::Uint32 => contents.uint_contents.len(),
            Self::Fp32 => contents.fp32_contents.len(),
            Self::Bytes => contents.bytes_contents.len(),
        }
    }

    /// `None` unless `raw` is exactly `count` elements.
    pub fn decode(self, mut raw: &[u8], count: usize) -> Option<InferTensorContents> {
        let mut contents = InferTensorContents::default();
        for _ in 0..count {
            match self {
                Self::Bool => contents.bool_contents.push(*raw.split_off_first()? != 0),
                Self::Int32 => contents.int_contents.push(word(&mut raw)?.cast_signed()),
                Self::Uint32 => contents.uint_contents.push(word(&mut raw)?),
                Self::Fp32 => contents.fp32_contents.push(f32::from_bits(word(&mut raw)?)),
                Self::Bytes => {
                    let length = word(&mut raw)? as usize;
                    contents.bytes_contents.push(raw.split_off(..length)?.to_vec());
                }
            }
        }
        raw.is_empty().then_some(contents)
    }
}

fn word(raw: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(raw.split_off(..4)?.try_into().ok()?))
}

/// The raw form of an output, which holds numbers or strings.
pub fn encode(contents: &InferTensorContents) -> Vec<u8> {
    let mut raw: Vec<u8> = contents.uint_contents.iter().flat_map(|n| n.to_le_bytes()).collect();
    raw.extend(contents.fp32_contents.iter().flat_map(|x| x.to_le_bytes()));
    for element in &contents.bytes_contents {
        raw.extend((element.len() as u32).to_le_bytes());
        raw.extend(element);
    }
    raw
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_contents_hold_exactly_their_elements() {
        let raw = b"\x02\0\0\0hi\0\0\0\0";
        let contents = Datatype::Bytes.decode(raw, 2).unwrap();
        assert_eq!(contents.bytes_contents, [&b"hi"[..], b""]);
        assert_eq!(encode(&contents), raw);
        assert_eq!(Datatype::Int32.decode(b"\xfe\xff\xff\xff", 1).unwrap().int_contents, [-2]);
        for (datatype, raw, count) in [
            (Datatype::Bytes, &raw[..], 1),
            (Datatype::Bytes, raw, 3),
            (Datatype::Bytes, b"\xff\xff\xff\xffhi", 1),
            (Datatype::Int32, b"\0\0\0", 1),
            (Datatype::Bool, b"", 1),
        ] {
            assert_eq!(datatype.decode(raw, count), None);
        }
    }
}
