//! The masks after drafts are those that the answer would have there.

use std::sync::mpsc;

use baton_core::TokenId;

use crate::{STOP, advance, allowed, matcher, tokens};

const SPECIAL: TokenId = STOP + 1;

/// How many drafts are allowed, and how many masks come. Each mask must be that of a plain answer,
/// and the drafts must leave no trace.
#[track_caller]
fn check(grammar: &str, output: &str, drafts: &[TokenId], want: (usize, usize)) {
    let plain = |output: &[TokenId]| advance(matcher(grammar), output).unwrap().1;
    let (output, (sender, notices)) = (tokens(output), mpsc::channel());
    let job = matcher(grammar).start_masks(&output, drafts, move || sender.send(()).unwrap());
    assert_eq!(notices.iter().count(), 2);
    let mut matcher = job.take().unwrap().unwrap();
    let masks = matcher.take_masks().unwrap();
    assert_eq!((job.allowed_drafts().unwrap(), masks.len()), want);
    for (depth, mask) in masks.iter().enumerate() {
        assert_eq!(allowed(mask), plain(&[&output, &drafts[..depth]].concat()), "depth {depth}");
    }
    assert_eq!(advance(matcher, &output).unwrap().1, plain(&output));
}

#[test]
fn drafts_are_cut_where_the_grammar_forbids_them() {
    let pairs = "start: /([a-z][0-9]){1,3}/";
    check(pairs, "a", &tokens("1b2"), (3, 4));
    check(pairs, "a", &tokens("1bb2"), (2, 3));
    check(pairs, "a", &tokens("b1"), (0, 1));
    check(pairs, "a1b2c", &tokens("3d"), (1, 2));
    check(pairs, "a", &[b'1'.into(), STOP, b'b'.into()], (1, 2));
    check(pairs, "a", &[b'1'.into(), SPECIAL, b'b'.into()], (1, 2));
    check(r#"start: "a" <[257]> "bc""#, "a", &[SPECIAL, b'b'.into(), b'x'.into()], (2, 3));
    // The parser cannot take back the tokens of a lexeme that has a `stop`.
    check("start: text \"!\"\ntext[stop=\";\"]: /[a-z]*/", "a", &tokens("bc"), (2, 3));
}

#[test]
fn a_dead_end_after_a_draft_does_not_fail_the_answer() {
    // After `b` the only way on is a stop token, where the answer is not complete.
    check(r#"start: "a" ("b" <[256]> "c" | "d")"#, "a", &tokens("b"), (1, 1));
}
