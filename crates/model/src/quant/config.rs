//! Finds a folder's quantization config, and has its publisher read it.

use std::path::Path;

use super::{
    PackedFormat, QuantMethod, Quantization,
    declared::{allow_only, block_shape},
    publishers::{awq, compressed_tensors, gptq, modelopt},
};
use crate::{Result, config::Fields, files};

/// The second is what early versions of `compressed-tensors` wrote.
const KEYS: [&str; 2] = ["quantization_config", "compression_config"];

impl Quantization {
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
                allow_only(fields, "fmt", &["e4m3", "float8_e4m3fn"])?;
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
