//! Makes sure that a grammar compiles within its limits, before any worker sees it.

use std::io;
use std::process::Output;
use std::sync::Arc;

use baton_grammar::{GrammarError, check};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Error;
use crate::jobs::{Jobs, Load};

/// The inner error is the grammar's fault.
pub async fn checked(
    jobs: &Jobs,
    grammar: String,
) -> Result<Result<Arc<str>, GrammarError>, Error> {
    if let Some(known) = jobs.checked_grammars.find(&grammar) {
        return Ok(Ok(known));
    }
    let (load, grammar) = (Load::Grammar(grammar.len()), Arc::<str>::from(grammar));
    let verdict = match check::command() {
        Some(command) => {
            let _turn = jobs.wait_for_turn(load).await?;
            // Of many requests that came at once with this grammar, the first has checked it by now.
            if let Some(known) = jobs.checked_grammars.find(&grammar) {
                return Ok(Ok(known));
            }
            let child = run_child(command.into(), &grammar).await;
            child.and_then(|child| check::verdict(&child)).map_err(|error| {
                Error::Internal(format!("the process that checks constraints has failed: {error}"))
            })?
        }
        None => {
            let grammar = grammar.clone();
            jobs.run(load, move || check::in_process(&grammar)).await?
        }
    };
    Ok(verdict.map(|()| grammar).inspect(|grammar| jobs.checked_grammars.insert(grammar.clone())))
}

/// Dropping the future, as happens when the client leaves, kills the child.
async fn run_child(mut command: Command, input: &str) -> io::Result<Output> {
    let mut child = command.kill_on_drop(true).spawn()?;
    child.stdin.take().expect("its input is a pipe").write_all(input.as_bytes()).await?;
    child.wait_with_output().await
}
