//! What a folder declares about its quantization.

use std::{fmt, num::NonZeroUsize, path::Path};

use super::{
    PackedFormat,
    fp8::BlockShape,
    int::IntScheme,
    publishers::{awq, compressed_tensors, gptq, modelopt},
    targets::Targets,
};
use crate::{Result, config::Fields, files};

/// The second is what early versions of `compressed-tensors` wrote.
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];
pub(super) const REMEDY: &str =
    "use a checkpoint in bf16, f16, f32, FP8, MXFP4, NVFP4, or integers of 4 or 8 bits";

/// Whose conventions a checkpoint follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantMethod {
    Awq,
    CompressedTensors,
    Fp8,
    Gptq,
    ModelOpt,
    Mxfp4,
}

impl QuantMethod {
    const ALL: [Self; 6] =
        [Self::Awq, Self::CompressedTensors, Self::Fp8, Self::Gptq, Self::ModelOpt, Self::Mxfp4];

    /// As `quant_method` spells it.
    fn name(self) -> &'static str {
        match self {
            Self::Awq => "awq",
            Self::CompressedTensors => "compressed-tensors",
            Self::Fp8 => "fp8",
            Self::Gptq => "gptq",
            Self::ModelOpt => "modelopt",
            Self::Mxfp4 => "mxfp4",
        }
    }
}

impl fmt::Display for QuantMethod {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The schemes that a checkpoint's matrices may have.
#[derive(Clone)]
pub(crate) struct Quantization {
    pub method: QuantMethod,
    /// Of the FP8 weights that have neither one scale nor one for each row.
    pub(super) fp8_block: Option<BlockShape>,
    pub(super) ints: Vec<(IntScheme, Targets)>,
    pub(super) fp4: Vec<PackedFormat>,
    /// What the stored zero points lack.
    pub(super) zero_point_offset: u8,
}

impl Quantization {
    /// With no schemes yet.
    pub(super) fn new(method: QuantMethod) -> Self {
        Self { method, fp8_block: None, ints: Vec::new(), fp4: Vec::new(), zero_point_offset: 0 }
    }

    /// Reads `config.json`. `None` if it declares nothing.
    pub fn read(config: &Fields) -> Result<Option<Self>> {
        for key in KEYS {
            let Some(fields) = config.object(key)? else { continue };
            // Early versions of ModelOpt name no method.
            let implied = modelopt::names_an_algorithm(&fields).then_some(QuantMethod::ModelOpt);
            return Self::of(&fields, implied).map(Some);
        }
        Ok(None)
    }

    /// Reads the file that a quantizer wrote beside a `config.json` that declares nothing.
    pub fn read_beside(folder: &Path) -> Result<Option<Self>> {
        for (name, method) in [
            (files::MODELOPT_CONFIG, QuantMethod::ModelOpt),
            (files::GPTQ_CONFIG, QuantMethod::Gptq),
            (files::AWQ_CONFIG, QuantMethod::Awq),
        ] {
            let path = folder.join(name);
            if let Some(text) = files::read_optional(&path)? {
                return Self::of(&Fields::parse(&path, &text)?, Some(method)).map(Some);
            }
        }
        Ok(None)
    }

    fn of(fields: &Fields, implied: Option<QuantMethod>) -> Result<Self> {
        let method = match implied {
            Some(method) if !fields.has("quant_method") => method,
            _ => declared_method(fields)?,
        };
        match method {
            QuantMethod::Awq => awq::read_config(fields),
            QuantMethod::CompressedTensors => compressed_tensors::read_config(fields),
            QuantMethod::Gptq => gptq::read_config(fields),
            QuantMethod::ModelOpt => modelopt::read_config(fields),
            QuantMethod::Mxfp4 => Ok(Self { fp4: vec![PackedFormat::Mxfp4], ..Self::new(method) }),
            QuantMethod::Fp8 => {
                allow_only(fields, "fmt", &["e4m3"])?;
                allow_only(fields, "expert_dtype", &["fp8"])?;
                let fp8_block = block_shape(fields, "weight_block_size")?;
                Ok(Self { fp8_block, ..Self::new(method) })
            }
        }
    }

    /// The weights that `config` declares, in words, if they cannot be read.
    pub fn unsupported_format(config: &Fields) -> Option<String> {
        let declared = KEYS.iter().find_map(|key| config.object(key).ok().flatten())?;
        Self::read(config).is_err().then(|| describe(&declared))
    }
}

fn declared_method(fields: &Fields) -> Result<QuantMethod> {
    let name: String = fields.require("quant_method")?;
    let method = QuantMethod::ALL.into_iter().find(|x| name.eq_ignore_ascii_case(x.name()));
    method.ok_or_else(|| {
        let known = QuantMethod::ALL.map(QuantMethod::name).join(", ");
        let remedy =
            format!("it would need {}. The supported methods are {known}", describe(fields));
        fields.unsupported(format!("the `quant_method` {name:?}"), remedy)
    })
}

/// Names the format by the most telling key that it has.
fn describe(fields: &Fields) -> String {
    let keys = ["quant_algo", "expert_dtype", "format", "quant_method"];
    let name = keys.iter().find_map(|key| fields.get::<String>(key).ok().flatten());
    format!("weights quantized as {}", name.as_deref().unwrap_or("it declares"))
}

pub(super) fn block_shape(fields: &Fields, key: &str) -> Result<Option<BlockShape>> {
    Ok(fields.get::<[NonZeroUsize; 2]>(key)?.map(|block| block.map(NonZeroUsize::get)))
}

/// Refuses a value of `key` that is not among `known`, in any case of letters.
pub(super) fn allow_only(fields: &Fields, key: &str, known: &[&str]) -> Result<()> {
    let is_known = |value: &str| known.iter().any(|known| value.eq_ignore_ascii_case(known));
    match fields.get::<String>(key)?.filter(|value| !is_known(value)) {
        Some(other) => Err(fields.unsupported(
            format!("the quantization's `{key}` {other:?}"),
            format!("use a checkpoint with {}", known.join(" or ")),
        )),
        None => Ok(()),
    }
}
