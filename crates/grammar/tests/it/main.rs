//! Constraints over a vocabulary of single bytes and three special tokens.

mod costs;
mod drafts;
mod kinds;
mod reasoning;
mod schemas;

use std::sync::{Arc, mpsc};

use baton_core::TokenId;
use baton_grammar::{Compiler, Constraint, GrammarError, Matcher};

const STOP: TokenId = 256;

fn tokens(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

fn compiler() -> Compiler {
    Compiler::new(|| Ok((0..=u8::MAX).map(|byte| vec![byte]).chain(vec![vec![]; 3]).collect()))
}

fn checked(constraint: &Constraint) -> Result<String, GrammarError> {
    let grammar = constraint.grammar()?;
    baton_grammar::check::in_process(&grammar).map(|()| grammar)
}

/// The matcher back, and the tokens that may follow `output`.
fn advance(matcher: Matcher, output: &[TokenId]) -> Result<(Matcher, Vec<TokenId>), GrammarError> {
    let (sender, finished) = mpsc::channel();
    let job = matcher.start_masks(output, &[], move || sender.send(()).unwrap());
    finished.recv().unwrap();
    let mut matcher = job.take().unwrap()?;
    let tokens = allowed(&matcher.take_masks().unwrap()[0]);
    Ok((matcher, tokens))
}

fn allowed(mask: &[u32]) -> Vec<TokenId> {
    (0..mask.len() as u32 * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

fn matcher(grammar: &str) -> Matcher {
    Matcher::new(&Arc::new(compiler()), &grammar.into(), &[STOP])
}

/// Whether the masks let a model write exactly `answer`, and then stop.
fn can_write(mut matcher: Matcher, answer: &[TokenId]) -> bool {
    for (at, next) in answer.iter().chain([&STOP]).enumerate() {
        let allowed;
        (matcher, allowed) = advance(matcher, &answer[..at]).unwrap();
        if !allowed.contains(next) {
            return false;
        }
    }
    true
}

#[track_caller]
fn check_grammar(grammar: &str, fits: &[&str], does_not: &[&str]) {
    let compiler = Arc::new(compiler());
    for text in fits.iter().chain(does_not) {
        let matcher = Matcher::new(&compiler, &grammar.into(), &[STOP]);
        assert_eq!(can_write(matcher, &tokens(text)), fits.contains(text), "{text:?}");
    }
}

#[track_caller]
fn check(constraint: Constraint, fits: &[&str], does_not: &[&str]) {
    check_grammar(&constraint.grammar().unwrap(), fits, does_not);
}

fn choice(texts: &[&str]) -> Constraint {
    Constraint::Choice(texts.iter().map(|&text| text.to_owned()).collect())
}
