//! The flags of LoRA adapters, and the reading of an adapter from a folder or the hub.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use baton_core::{ADAPTER_RANK_MAX, Adapter, Placement};
use baton_hub::HubSettings;
use baton_loader::LoraSettings;
use baton_model::{AdapterTargets, Model};
use baton_worker::{ADAPTERS_MAX, AdapterReader, AdapterSettings, check_adapter_name};
use clap::Args;
use serde::Deserialize;

#[derive(Debug, Args)]
#[command(next_help_heading = "LoRA adapters")]
pub struct AdapterArgs {
    /// Serve LoRA adapters beside the model
    #[arg(long)]
    enable_lora: bool,

    /// The adapters to start with, each from a folder or a name on the Hugging Face Hub
    #[arg(long, num_args = 1.., value_name = "NAME=PATH", value_parser = module)]
    lora_modules: Vec<Module>,

    /// The most adapters that one step uses; requests for others wait [default: --max-num-seqs, or on a GPU as many as fit in 2 GiB]
    #[arg(long, value_name = "COUNT")]
    max_loras: Option<NonZeroU32>,

    /// The highest rank that an adapter may have, up to 256
    #[arg(long, default_value = "16", value_name = "RANK")]
    max_lora_rank: NonZeroU32,
}

/// vLLM takes it as JSON too, with further keys that only label the adapter.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Module {
    name: String,
    path: String,
}

#[derive(Debug)]
struct Reader {
    targets: AdapterTargets,
    hub: HubSettings,
}

impl AdapterArgs {
    pub fn settings(&self) -> Option<LoraSettings> {
        let (max_loras, max_rank) = (self.max_loras, self.max_lora_rank.get());
        self.enable_lora.then_some(LoraSettings { max_loras, max_rank })
    }

    /// Refuses what is wrong whatever the model with these `names` is.
    pub fn check(&self, names: &[String]) -> Result<()> {
        let (modules, rank) = (&self.lora_modules, self.max_lora_rank.get());
        ensure!(self.enable_lora || modules.is_empty(), "--lora-modules needs --enable-lora");
        ensure!(
            !self.enable_lora || rank <= ADAPTER_RANK_MAX,
            "--max-lora-rank is {rank}, but it can be {ADAPTER_RANK_MAX} at most; lower it"
        );
        ensure!(modules.len() <= ADAPTERS_MAX, "--lora-modules takes at most {ADAPTERS_MAX}");
        for (at, Module { name, .. }) in modules.iter().enumerate() {
            check_adapter_name(name, names.iter().map(String::as_str))
                .map_err(|problem| anyhow!("--lora-modules: {problem}"))?;
            let is_repeated = modules[..at].iter().any(|earlier| earlier.name == *name);
            ensure!(!is_repeated, "--lora-modules has the name {name:?} twice");
        }
        Ok(())
    }

    /// Blocks while it reads the adapters of `--lora-modules`.
    pub fn open(
        &self,
        hub: HubSettings,
        model: &Model,
        placement: Placement,
    ) -> Result<Option<AdapterSettings>> {
        // The loader refuses the flag for a model that pools.
        let Some(settings) = self.settings().filter(|_| model.pooler.is_none()) else {
            return Ok(None);
        };
        let targets =
            AdapterTargets::new(&model.decoder, settings.max_rank, placement.shares_experts());
        let (reader, mut initial) = (Reader { targets, hub }, BTreeMap::new());
        for Module { name, path } in &self.lora_modules {
            let adapter = reader.open(path);
            let adapter = adapter.with_context(|| format!("cannot load the adapter {name:?}"))?;
            initial.insert(name.clone(), adapter);
        }
        Ok(Some(AdapterSettings { reader: Arc::new(reader), initial }))
    }
}

impl Reader {
    fn open(&self, source: &str) -> Result<Adapter> {
        Ok(self.targets.read(&self.hub.locate_adapter(source)?)?)
    }
}

impl AdapterReader for Reader {
    fn read(&self, source: &str) -> Result<Adapter, String> {
        self.open(source).map_err(|error| format!("{error:#}"))
    }
}

fn module(text: &str) -> Result<Module, &'static str> {
    let module = match text.trim_start().starts_with('{') {
        true => serde_json::from_str(text).ok(),
        false => (text.split_once('='))
            .map(|(name, path)| Module { name: name.into(), path: path.into() }),
    };
    module
        .filter(|module| !module.path.is_empty())
        .ok_or(r#"expected NAME=PATH, or a JSON object with "name" and "path""#)
}

#[cfg(test)]
mod tests {
    use crate::cli::tests::serve;

    #[test]
    fn modules_are_read_as_vllm_reads_them_and_checked() {
        let json = r#"{"name":"b","path":"x=y","base_model_name":"m"}"#;
        let args = serve(&format!("--enable-lora --lora-modules a=/p/step=3 {json}")).unwrap();
        let modules = args.engine.adapters.lora_modules.iter().map(|it| [&it.name, &it.path]);
        assert_eq!(Vec::from_iter(modules), [["a", "/p/step=3"], ["b", "x=y"]]);
        assert!(serve("--lora-modules a").is_err() && serve("--lora-modules a=").is_err());
        for (flags, want) in [
            ("--max-lora-rank 512", ""),
            ("--enable-lora --max-lora-rank 256", ""),
            ("--enable-lora --max-lora-rank 320", "256 at most"),
            ("--lora-modules a=b", "needs --enable-lora"),
            ("--enable-lora --lora-modules a=b a=c", "twice"),
            ("--enable-lora --lora-modules =b", "1 to 256 bytes"),
            ("--enable-lora --served-model-name x y --lora-modules y=b", "a name of the model"),
        ] {
            let args = serve(flags).unwrap();
            let got = args.engine.adapters.check(args.model.names()).err().map(|it| it.to_string());
            let got = got.unwrap_or_default();
            assert!(got.contains(want) && got.is_empty() == want.is_empty(), "{flags}: {got}");
        }
    }
}
