//! Reads a LoRA adapter as PEFT saves it, and fits it to a decoder's matrices.

mod config;
mod experts;
mod origin;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use baton_core::{Adapter, AdapterWeights, LowRank};

pub use self::origin::{Origin, Stride};
use self::{config::AdapterConfig, origin::module_name};
use crate::{
    Decoder, ModelError, Result,
    checkpoint::{Stored, open_file},
    files,
};

/// What PEFT puts before the names of the model that it wraps.
const WRAPPER: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The modules of a decoder that adapters may change. It holds none of their weights.
#[derive(Clone, Debug)]
pub struct AdapterTargets {
    /// `[outputs, inputs]`.
    shapes: BTreeMap<Arc<str>, [usize; 2]>,
    max_rank: usize,
    /// Whether other ranks compute some of the routed experts.
    shares_experts: bool,
}

/// A row-major matrix of the file.
struct Factor {
    values: Vec<f32>,
    rows: usize,
    columns: usize,
}

/// One adapter on its way in.
struct Reader<'a> {
    targets: &'a AdapterTargets,
    config: AdapterConfig,
    path: PathBuf,
    weights: AdapterWeights,
}

impl AdapterTargets {
    pub fn new(decoder: &Decoder, max_rank: u32, shares_experts: bool) -> Self {
        let gates = decoder.moes().flat_map(|moe| {
            let shared = moe.shared.as_ref().and_then(|shared| shared.gate.as_ref());
            shared.into_iter().chain([&moe.router.linear])
        });
        let origins = decoder.linears().chain(gates).filter_map(|linear| linear.origin.as_ref());
        let shapes = origins.map(|origin| (origin.module.clone(), origin.shape)).collect();
        Self { shapes, max_rank: max_rank as usize, shares_experts }
    }

    /// Each with its outputs and inputs.
    pub fn modules(&self) -> impl Iterator<Item = (&str, [usize; 2])> {
        self.shapes.iter().map(|(module, &shape)| (&**module, shape))
    }

    /// Refuses what an adapter's config alone shows to be unsupported.
    pub fn check_config(folder: &Path) -> Result<()> {
        AdapterConfig::read(folder).map(drop)
    }

    /// Copies the adapter in `folder` into memory. Every tensor that has any effect is used or refused.
    pub fn read(&self, folder: &Path) -> Result<Adapter> {
        let (config, path) = (AdapterConfig::read(folder)?, folder.join(files::ADAPTER_WEIGHTS));
        let (file, tensors) = open_file(&path)?;
        let mut reader = Reader { targets: self, config, path, weights: AdapterWeights::default() };
        let mut pairs = BTreeMap::<_, [Option<Stored>; 2]>::new();
        for stored in tensors {
            let split = |side: usize| Some((stored.name.strip_suffix(FACTORS[side])?, side));
            let Some((module, side)) = split(0).or_else(|| split(1)) else {
                let remedy = "an adapter may have only the lora_A and lora_B of linear layers";
                return Err(stored.unsupported("serving", remedy));
            };
            let module = module.to_owned();
            pairs.entry(module).or_default()[side] = Some(stored);
        }
        for (module, pair) in pairs {
            let [Some(a), Some(b)] = pair else {
                return Err(reader.invalid(format!("`{module}` lacks its lora_A or its lora_B")));
            };
            let module = module.strip_prefix(WRAPPER).unwrap_or(&module);
            reader.add(module, Factor::read(&a)?, Factor::read(&b)?)?;
        }
        file.check_unchanged()?;
        if reader.weights.0.is_empty() {
            return Err(reader.misfit("it has none of the model's layers".into()));
        }
        Ok(reader.weights.into_adapter())
    }
}

impl Reader<'_> {
    fn add(&mut self, module: &str, a: Factor, b: Factor) -> Result<()> {
        if let Some(stack) = experts::Stack::named(module) {
            return self.add_stack(&stack, &a, &b);
        }
        let name = module_name(module);
        let target = name.as_ref().and_then(|name| self.targets.shapes.get(name.as_str()));
        let (Some(name), Some(&shape)) = (name.as_ref(), target) else {
            // A layer that took no part in training, such as a vision tower's, still has zeros.
            if b.values.iter().all(|&value| value == 0.0) {
                return Ok(());
            }
            return Err(match name {
                Some(_) => self.misfit(format!("the model has no linear layer `{module}`")),
                None => self.unsupported(module, "only the text model's layers can be adapted"),
            });
        };
        let parameter = format!("{module}.weight");
        let key = if self.config.targets_parameter(&parameter) { &parameter } else { module };
        let (rank, scale) = self.rank_and_scale(key, [&a, &b], 1)?;
        if [b.rows, a.columns] != shape {
            return Err(self.other_shape(module, [b.rows, a.columns], shape));
        }
        self.insert(name, LowRank { rank, scale, a: a.values.into(), b: b.columns(0..rank) })
    }

    /// The factors are those of `copies` matrices.
    fn rank_and_scale(
        &self,
        key: &str,
        [a, b]: [&Factor; 2],
        copies: usize,
    ) -> Result<(usize, f32)> {
        let ((rank, scale), limit) = (self.config.rank_and_scale(key), self.targets.max_rank);
        if rank > limit {
            return Err(self.invalid(format!(
                "`{key}` has the rank {rank}, but --max-lora-rank is {limit}; raise that"
            )));
        }
        if [a.rows, b.columns] != [rank * copies; 2] || !scale.is_finite() {
            return Err(self.invalid(format!(
                "`{key}` has factors of the ranks {} and {}, but {} gives it the rank {rank} and \
                 the scale {scale}",
                a.rows / copies,
                b.columns / copies,
                files::ADAPTER_CONFIG
            )));
        }
        Ok((rank, scale))
    }

    fn insert(&mut self, name: &str, update: LowRank) -> Result<()> {
        if self.targets.shares_experts && name.contains(".experts.") {
            let remedy = "routed experts cannot be adapted under --enable-expert-parallel";
            return Err(self.unsupported(name, remedy));
        }
        match self.weights.0.insert(name.into(), update) {
            Some(_) => Err(self.invalid(format!("`{name}` is there under two names"))),
            None => Ok(()),
        }
    }

    fn invalid(&self, problem: String) -> ModelError {
        ModelError::invalid(&self.path, problem)
    }

    fn unsupported(&self, module: &str, remedy: &str) -> ModelError {
        ModelError::unsupported(&self.path, format!("an adapter of `{module}`"), remedy)
    }

    fn other_shape(&self, module: &str, found: [usize; 2], shape: [usize; 2]) -> ModelError {
        self.misfit(format!("`{module}` is {found:?} in the adapter and {shape:?} in the model"))
    }

    fn misfit(&self, problem: String) -> ModelError {
        let base = self.config.base.as_ref().map(|base| format!(" ({base:?})")).unwrap_or_default();
        self.invalid(format!("the adapter is for another base model{base}: {problem}"))
    }
}

impl Factor {
    fn read(stored: &Stored) -> Result<Self> {
        let &[rows @ (1..), columns @ (1..)] = stored.shape() else {
            return Err(stored.invalid(format!("is {:?}, which is no matrix", stored.shape())));
        };
        let tensor = stored.tensor(stored.shape())?;
        if !tensor.is_finite() {
            return Err(stored.invalid("has a value that is not finite".into()));
        }
        Ok(Self { values: tensor.to_f32(), rows, columns })
    }

    /// These columns, each as a row.
    fn columns(&self, columns: impl Iterator<Item = usize>) -> Arc<[f32]> {
        columns.flat_map(|at| self.values[at..].iter().step_by(self.columns)).copied().collect()
    }
}
