//! What a regular expression may cost, judged from its syntax before anything is compiled.
//!
//! llguidance matches by derivatives, and counts its fuel only between them. Nothing can stop one
//! derivative, and an expression may hide its dearest one behind any number of bytes, where a trial
//! compilation does not reach. One derivative
//! - copies a sequence once for each group around it,
//! - builds a union for each suffix of a run of optional parts, which is quadratic in that run,
//! - and does both for each count that a counted repetition around them may have reached.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{self, AssertionKind, Ast, ErrorKind, RepetitionKind, RepetitionRange};

/// For all the patterns of a constraint. A unit is about one node, or 30 bytes and 100 ns.
pub(crate) const PATTERN_COST_MAX: u64 = 2_000_000;
/// Where patterns are intersected, a union is built for each class of bytes.
const UNION_COST: u64 = 10;
/// The lexer's fuel ends an answer before it tracks more counts than this at once.
const COUNTS_MAX: u64 = 100_000;
/// What each of them may cost for free, since fuel bounds their sum as well.
const FREE_COST_PER_COUNT: u64 = 64;

/// The most that one derivative may cost. Zero for what does not parse, which compiling refuses.
pub(crate) fn cost(pattern: &str) -> u64 {
    Parser::new().parse(pattern).map_or(0, |ast| shape(&ast, 1).cost)
}

/// Whether `pattern` has look-around, a back-reference or a word boundary, which llguidance lacks.
pub(crate) fn is_unsupported(pattern: &str) -> bool {
    struct NoWordBoundary;

    impl ast::Visitor for NoWordBoundary {
        type Output = ();
        type Err = ();

        fn finish(self) -> Result<(), ()> {
            Ok(())
        }

        fn visit_pre(&mut self, ast: &Ast) -> Result<(), ()> {
            use AssertionKind::{NotWordBoundary, WordBoundary};
            match ast {
                Ast::Assertion(it) if matches!(it.kind, WordBoundary | NotWordBoundary) => Err(()),
                _ => Ok(()),
            }
        }
    }

    match Parser::new().parse(pattern) {
        Ok(ast) => ast::visit(&ast, NoWordBoundary).is_err(),
        Err(error) => matches!(
            error.kind(),
            ErrorKind::UnsupportedLookAround | ErrorKind::UnsupportedBackreference
        ),
    }
}

#[derive(Clone, Copy)]
struct Shape {
    cost: u64,
    /// The longest sequence that its derivative may be.
    length: u64,
    /// How many parts it adds to a sequence around it.
    parts: u64,
    /// How many of its atoms may match the first byte.
    firsts: u64,
    is_optional: bool,
}

impl Shape {
    /// `(x){1}` and `(x|x)` become `x`, whose optional parts then join the run around them.
    fn parts_if_unwrapped(self) -> u64 {
        if self.is_optional { self.parts.max(1) } else { 1 }
    }
}

const ATOM: Shape = Shape { cost: 1, length: 1, parts: 1, firsts: 1, is_optional: false };
const EMPTY: Shape = Shape { cost: 0, length: 0, parts: 0, firsts: 0, is_optional: true };

/// `counts` is how many states the repetitions around `ast` can be in. The parser bounds the depth.
fn shape(ast: &Ast, counts: u64) -> Shape {
    let for_all_counts =
        |cost: u64| cost + (counts - 1).saturating_mul(cost.saturating_sub(FREE_COST_PER_COUNT));
    match ast {
        Ast::Empty(_) | Ast::Flags(_) | Ast::Assertion(_) => EMPTY,
        Ast::Group(group) => shape(&group.ast, counts),
        Ast::Repetition(repetition) => {
            let (min, count) = match repetition.op.kind {
                RepetitionKind::ZeroOrOne | RepetitionKind::ZeroOrMore => (0, 1),
                RepetitionKind::OneOrMore => (1, 1),
                RepetitionKind::Range(RepetitionRange::Bounded(min, max)) => (min, max),
                RepetitionKind::Range(RepetitionRange::Exactly(count))
                | RepetitionKind::Range(RepetitionRange::AtLeast(count)) => (count, count),
            };
            let inner = shape(&repetition.ast, (counts * u64::from(count)).clamp(1, COUNTS_MAX));
            Shape {
                cost: inner.cost.saturating_add(for_all_counts(inner.length)),
                length: inner.length + 1,
                parts: inner.parts_if_unwrapped(),
                is_optional: min == 0 || inner.is_optional,
                ..inner
            }
        }
        Ast::Alternation(alternation) => {
            let branches = alternation.asts.iter().map(|branch| shape(branch, counts));
            branches.fold(Shape { firsts: 0, ..ATOM }, |all, branch| Shape {
                cost: all.cost.saturating_add(branch.cost + branch.firsts),
                length: all.length.max(branch.length),
                parts: all.parts.max(branch.parts_if_unwrapped()),
                firsts: all.firsts + branch.firsts,
                is_optional: all.is_optional || branch.is_optional,
            })
        }
        Ast::Concat(sequence) => {
            let (mut all, mut optional_run, mut unions) = (EMPTY, 0, 0);
            for part in sequence.asts.iter().map(|part| shape(part, counts)) {
                unions += optional_run * part.firsts;
                optional_run = if part.is_optional { optional_run + part.parts } else { 0 };
                all = Shape {
                    cost: all.cost.saturating_add(part.cost),
                    length: all.length + part.length,
                    parts: all.parts + part.parts,
                    firsts: all.firsts + if all.is_optional { part.firsts } else { 0 },
                    is_optional: all.is_optional && part.is_optional,
                };
            }
            let own = for_all_counts(all.length + unions * UNION_COST);
            Shape { cost: all.cost.saturating_add(own), ..all }
        }
        _ => ATOM,
    }
}
