//! From flags to a running model repository.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};
use baton_repository::{Options, Repository};
use baton_worker::RepositoryWorker;
use clap::Args;

use crate::monitor::ProcessMonitor;

/// The first argument of a process that runs a package.
const CHILD_ARGUMENT: &str = "pt2-child";

#[derive(Debug, Args)]
#[command(next_help_heading = "Model repository")]
pub struct RepositoryArgs {
    /// A Triton model repository, whose PT2 packages are served; MODEL is then optional
    #[arg(long, value_name = "FOLDER")]
    model_repository: Option<PathBuf>,

    /// Where libtorch.so is [default: in the torch of the Python on PATH]
    #[arg(long, value_name = "FOLDER")]
    libtorch: Option<PathBuf>,
}

/// Does not return in a process that a repository has started for one of its packages.
pub fn child_entry() {
    if env::args_os().nth(1).is_some_and(|word| word == CHILD_ARGUMENT) {
        baton_repository::run_child();
    }
}

/// Loads the repository into `monitor`, if there is one. A language model has the `taken` names.
pub async fn start(
    args: &RepositoryArgs,
    taken: &[String],
    monitor: &ProcessMonitor,
) -> Result<()> {
    let Some(folder) = args.model_repository.clone() else { return Ok(()) };
    let (libtorch, child_arguments) = (args.libtorch.clone(), vec![CHILD_ARGUMENT.into()]);
    let repository = Repository::load(Options { folder, libtorch, child_arguments }).await?;
    if let Some(name) = taken.iter().find(|name| repository.model(name, None).is_ok()) {
        bail!("the repository has a model {name:?} too; choose another --served-model-name");
    }
    monitor.repository.get_or_init(|| RepositoryWorker::new(repository, &mut monitor.registry()));
    Ok(())
}
