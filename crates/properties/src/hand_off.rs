//! A hand-off's frames: only a whole answer and real pages get through, and only undamaged.

use arbitrary::{Result, Unstructured};
use baton_proto::v1::prefill_event::Kind;
use baton_proto::v1::{self, link_output};
use baton_worker::hand_off_frames::{Expected, Parser, PrefillUpdate, open_pages, seal, seed_of};
use prost::Message;

use crate::draw;

const VOCAB_SIZE: u32 = 10;
const PAGE_BYTES: usize = 4;

pub fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let expected = Expected {
        pages: input.int_in_range(0..=4)?,
        scores: input.int_in_range(0..=1)?,
        routed_bytes: 0,
        tokens: input.int_in_range(0..=1)?,
        has_logprobs: input.arbitrary()?,
        vocab_size: VOCAB_SIZE,
    };
    let mut frames = Vec::new();
    for index in 0..input.int_in_range(1..=6)? {
        let mut payload = v1::PrefillEvent { kind: event(input, index)? }.encode_to_vec();
        // Before it is sealed, as by a peer with a fault of its own.
        if input.int_in_range(0..=7)? == 7 {
            draw::damage(input, &mut payload)?;
        }
        frames.push(seal(payload, index));
    }

    let news = parse(expected, &frames);
    let (mut ready, mut answers) = (0, 0);
    for (at, news) in news.iter().enumerate() {
        assert_eq!(at == 0, matches!(news, PrefillUpdate::Accepted(_)), "{frames:?}");
        match news {
            PrefillUpdate::Accepted(terms) => assert!(terms.read_pages_max > 0),
            &PrefillUpdate::Ready(now) => {
                assert!((ready..=expected.pages).contains(&now), "{frames:?}");
                ready = now;
            }
            PrefillUpdate::Answered(answer) => {
                answers += 1;
                let counts = (answers, answer.scores.len(), answer.tokens.len());
                assert_eq!(counts, (1, expected.scores, expected.tokens), "{frames:?}");
                assert!(answer.tokens.iter().all(|token| token.id < VOCAB_SIZE), "{frames:?}");
            }
            PrefillUpdate::Nothing | PrefillUpdate::Started => {}
        }
    }

    let at = input.choose_index(frames.len())?;
    if let Some(frame) = damaged(input, &frames[at])? {
        frames[at] = frame;
        assert_eq!(parse(expected, &frames).len(), at.min(news.len()), "{frames:?}");
    }
    check_pages(input)
}

fn check_pages(input: &mut Unstructured<'_>) -> Result<()> {
    let (transfer, first) = (draw::edgy(input)?, draw::edgy(input)? as u32);
    let range = v1::PageRange { transfer, first, count: draw::edgy(input)? as u32 };
    let bytes = draw::bytes(input, 2 * PAGE_BYTES)?;
    let frame = seal(bytes.clone(), seed_of(range));
    let open = |frame, range| open_pages(frame, range, PAGE_BYTES).ok().map(Vec::from);
    let fits = bytes.len() == range.count as usize * PAGE_BYTES;
    assert_eq!(open(frame.clone(), range), fits.then_some(bytes));
    assert_eq!(open(frame.clone(), v1::PageRange { first: first ^ 1, ..range }), None);
    assert_eq!(damaged(input, &frame)?.and_then(|frame| open(frame, range)), None);
    Ok(())
}

/// The news up to the first error.
fn parse(expected: Expected, frames: &[v1::Sealed]) -> Vec<PrefillUpdate> {
    let mut parser = Parser::new(expected);
    frames.iter().map_while(|frame| parser.take(frame.clone()).ok()).collect()
}

/// Another frame that this one could have become on the wire.
fn damaged(input: &mut Unstructured<'_>, frame: &v1::Sealed) -> Result<Option<v1::Sealed>> {
    let mut wire = frame.encode_to_vec();
    draw::damage(input, &mut wire)?;
    Ok(v1::Sealed::decode(&wire[..]).ok().filter(|other| other != frame))
}

fn event(input: &mut Unstructured<'_>, index: u64) -> Result<Option<Kind>> {
    let score = |input: &mut Unstructured<'_>| {
        Ok(v1::LinkLogprobs { chosen: input.arbitrary()?, top: Vec::new() })
    };
    let token = |input: &mut Unstructured<'_>| {
        let logprobs = draw::list(input, 1, score)?.pop();
        Ok(v1::LinkToken { id: input.int_in_range(0..=VOCAB_SIZE)?, logprobs })
    };
    Ok(match (index, input.int_in_range(0..=7)?) {
        (0, ..7) | (1.., 7) => Some(Kind::Accepted(v1::PrefillAccepted {
            transfer: input.arbitrary()?,
            read_pages_max: draw::edgy(input)? as u32,
        })),
        (_, 0) => None,
        (_, 1..=2) => Some(Kind::PagesReady(input.int_in_range(0..=5)?)),
        _ => Some(Kind::Output(v1::LinkOutput {
            prompt_logprobs: draw::list(input, 1, score)?,
            tokens: draw::list(input, 1, token)?,
            end: draw::list(input, 1, |it| it.int_in_range(0..=4))?
                .pop()
                .map(link_output::End::Finish),
            ..Default::default()
        })),
    })
}
