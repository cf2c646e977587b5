//! From a request's constraint or forced tools to a grammar that is safe to send to a worker.

use std::collections::VecDeque;
use std::io;
use std::process::Output;
use std::sync::{Arc, Mutex};

use baton_grammar::{Constraint, GrammarError, Marker, Reasoning, Schemas, check};
use baton_text::{Tokenizer, Tools};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Error;
use crate::jobs::{Jobs, Load};
use crate::model::Model;

const CHECKED_GRAMMARS_MAX: usize = 256;

/// The grammars that passed their check most recently, the latest last.
#[derive(Default)]
pub struct CheckedGrammars(Mutex<VecDeque<Arc<str>>>);

impl CheckedGrammars {
    fn find(&self, grammar: &str) -> Option<Arc<str>> {
        let mut known = self.0.lock().expect("not poisoned");
        let at = known.iter().rposition(|it| **it == *grammar)?;
        let found = known.remove(at)?;
        known.push_back(found.clone());
        Some(found)
    }

    fn insert(&self, grammar: Arc<str>) {
        let mut known = self.0.lock().expect("not poisoned");
        if known.len() == CHECKED_GRAMMARS_MAX {
            known.pop_front();
        }
        known.push_back(grammar);
    }
}

/// What binds the answer: the client's constraint, or the calls that it requires. `tools` are those
/// of a chat.
pub async fn grammar(
    model: &Model,
    constraint: Option<Constraint>,
    tools: Option<&Tools>,
) -> Result<Option<Arc<str>>, Error> {
    let (field, grammar) = match (constraint, tools) {
        (Some(_), Some(tools)) if tools.are_forced() || tools.are_optional() => {
            let message = "structured output leaves no place for a tool call; remove it, or set \
                           tool_choice to none";
            return Err(Error::invalid("tool_choice", message));
        }
        (Some(constraint), _) => {
            let (name, load) = (constraint.name(), Load::of_constraint(&constraint));
            (name, model.jobs.run(load, move || constraint.grammar()).await?)
        }
        (None, Some(tools)) if tools.are_forced() => {
            let (load, tools, mut schemas) =
                (Load::of_calls(tools), tools.clone(), Schemas::default());
            let job =
                move || tools.grammar(|schema, is_strict| schemas.arguments(schema, is_strict));
            ("tools", model.jobs.run(load, job).await?)
        }
        (None, _) => return Ok(None),
    };
    let refusal = |error: GrammarError| match field {
        "tools" => {
            Error::invalid(field, format!("the tools' parameters cannot be enforced: {error}"))
        }
        _ => Error::invalid(field, format!("the {field} cannot be used: {error}")),
    };
    checked(&model.jobs, grammar.map_err(refusal)?).await?.map(Some).map_err(refusal)
}

/// The inner error is the grammar's fault.
async fn checked(jobs: &Jobs, grammar: String) -> Result<Result<Arc<str>, GrammarError>, Error> {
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

/// The grammar for a chat's answer, with room for reasoning if the model has a way to mark that and
/// its template has not closed it already. `prompt_end` is the text that the prompt ends with.
pub fn after_reasoning(
    grammar: Arc<str>,
    tokenizer: &Tokenizer,
    prompt_end: &str,
    is_call: bool,
) -> Arc<str> {
    let Some(format) = tokenizer.reasoning_format() else { return grammar };
    let [open, close] = format.markers();
    if prompt_end.trim_end().ends_with(close) {
        return grammar;
    }
    let marker = |text: &str| {
        let tokens = tokenizer.encode(text, false).ok();
        let special_tokens = tokens.filter(|ids| ids.iter().any(|&id| tokenizer.is_special(id)));
        Marker { text: text.to_owned(), special_tokens }
    };
    let open = (!format.is_opened_by(prompt_end)).then(|| marker(open));
    // A model that sets out to write `<tool_call>` would be led from its `<` into reasoning.
    let is_spelled_out = |open: &Marker| {
        open.special_tokens.is_none()
            && tokenizer.encode(&open.text, false).is_ok_and(|ids| ids.len() > 1)
    };
    if is_call && open.as_ref().is_some_and(is_spelled_out) {
        return grammar;
    }
    Reasoning { open, close: marker(close) }.before(&grammar).into()
}
