//! From a request's constraint and tools to a grammar that is safe to send to a worker.

mod calls;
mod check;
mod harmony;

use std::sync::Arc;

use baton_grammar::{Constraint, GrammarError, Marker, Reasoning, Schemas};
use baton_text::{Splitter, Tokenizer, Tools};

use self::calls::{CallGrammar, Otherwise};
use self::check::checked;
use self::harmony::{HarmonyGrammar, Position};
use crate::Error;
use crate::jobs::Load;
use crate::model::Model;

pub async fn of_constraint(model: &Model, constraint: Constraint) -> Result<Arc<str>, Error> {
    let (field, load) = (constraint.name(), Load::of_constraint(&constraint));
    let refusal = |error| Error::invalid(field, format!("the {field} cannot be used: {error}"));
    let is_compact = model.tokenizer.wants_compact_json();
    let schemas = if is_compact { Schemas::compact() } else { Schemas::default() };
    let grammar = model.jobs.run(load, move || constraint.grammar_with(schemas)).await?;
    checked(&model.jobs, grammar.map_err(refusal)?).await?.map_err(refusal)
}

/// What binds a chat's answer, if anything does. `constraint` is the grammar of the client's.
pub async fn of_chat(
    model: &Model,
    tools: &Tools,
    constraint: Option<Arc<str>>,
) -> Result<Option<Arc<str>>, Error> {
    let otherwise = match constraint {
        _ if tools.are_forced() => Otherwise::Nothing,
        Some(grammar) if tools.are_optional() => Otherwise::Grammar(grammar),
        None if tools.are_optional() && tools.callable().any(|it| it.is_strict) => Otherwise::Text,
        constraint => return Ok(constraint),
    };
    let (load, tools) = (Load::of_calls(tools), tools.clone());
    let write = move |tokenizer: &Tokenizer| {
        let grammar = CallGrammar::new(tokenizer.format_of_calls(), &tools, otherwise)?;
        Ok((grammar.lark(Marker::plain), grammar.lark(|text| marker(tokenizer, text))))
    };
    of_tools(model, load, write).await.map(Some)
}

/// Like [`of_chat`] with [`after_reasoning`], for a model that writes Harmony.
pub async fn of_harmony(
    model: &Model,
    tools: &Tools,
    constraint: Option<Arc<str>>,
    has_budget: bool,
    splitter: &Splitter,
) -> Result<Option<Arc<str>>, Error> {
    // The model calls a tool that it sees even if it may not, and reasons again if it is cut short.
    let binds_calls = !tools.are_optional() || tools.callable().any(|it| it.is_strict);
    if constraint.is_none() && !has_budget && (tools.definitions().is_empty() || !binds_calls) {
        return Ok(None);
    }
    let (load, tools, position) = (Load::of_calls(tools), tools.clone(), Position::of(splitter));
    let write = move |tokenizer: &Tokenizer| {
        let grammar = HarmonyGrammar::new(&tools, constraint, position)?;
        Ok((grammar.lark(Marker::plain), grammar.lark(|text| marker(tokenizer, text))))
    };
    of_tools(model, load, write).await.map(Some)
}

/// `write` gives a grammar with plain markers and then with the model's own, since the check knows
/// no vocabulary, and so no special tokens.
async fn of_tools(
    model: &Model,
    load: Load,
    write: impl FnOnce(&Tokenizer) -> Result<(String, String), GrammarError> + Send + 'static,
) -> Result<Arc<str>, Error> {
    let refusal = |error: GrammarError| {
        Error::invalid("tools", format!("the tools' parameters cannot be enforced: {error}"))
    };
    let (plain, grammar) = model.run(load, write).await?.map_err(refusal)?;
    checked(&model.jobs, plain).await?.map_err(refusal)?;
    Ok(grammar.into())
}

/// `grammar` with room for reasoning, if `splitter`, which has read nothing yet, expects any.
pub fn after_reasoning(
    grammar: Arc<str>,
    tokenizer: &Tokenizer,
    splitter: &Splitter,
    tools: &Tools,
) -> Arc<str> {
    let format = tokenizer.reasoning_format();
    let Some(format) = format.filter(|_| splitter.is_reasoning() || splitter.may_open_reasoning())
    else {
        return grammar;
    };
    let [open, close] = format.markers();
    let open = (!splitter.is_reasoning()).then(|| marker(tokenizer, open));
    // A model that sets out to write `<tool_call>` could be led from its `<` into reasoning.
    let is_spelled_out =
        |open: &Marker| open.special_tokens.is_none() && tokenizer.token_id(&open.text).is_none();
    if tools.are_forced() && open.as_ref().is_some_and(is_spelled_out) {
        return grammar;
    }
    Reasoning { open, close: marker(tokenizer, close) }.before(&grammar).into()
}

/// `grammar`, and then any amount of whitespace, so that it never forces an answer to end.
pub fn open_ended(grammar: &str) -> Arc<str> {
    format!("start: unpadded /\\s+/?\n{}", grammar.replacen("start", "unpadded", 1)).into()
}

fn marker(tokenizer: &Tokenizer, text: &str) -> Marker {
    let tokens = tokenizer.encode(text, false).ok();
    let special_tokens = tokens.filter(|ids| ids.iter().any(|&id| tokenizer.is_special(id)));
    Marker { text: text.to_owned(), special_tokens }
}

#[cfg(test)]
mod tests;
