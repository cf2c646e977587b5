//! Seeded properties of the parser. A failure prints its seed.

use baton_core::FinishReason;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::prefill_event::Kind;
use super::*;

const SEEDS: u64 = 2000;
const EXPECTED: Expected = Expected {
    pages: 6,
    scores: 2,
    routed_bytes: 0,
    tokens: 1,
    has_logprobs: false,
    vocab_size: 10,
};

fn output(scores: usize, tokens: &[u32], ends: bool) -> Option<Kind> {
    Some(Kind::Output(v1::LinkOutput {
        prompt_logprobs: vec![v1::LinkLogprobs::default(); scores],
        tokens: tokens.iter().map(|&id| v1::LinkToken { id, logprobs: None }).collect(),
        end: ends.then(|| End::Ok(FinishReason::Length).into()),
        ..Default::default()
    }))
}

fn accepted(read_pages_max: u32) -> Option<Kind> {
    Some(Kind::Accepted(v1::PrefillAccepted { transfer: 7, read_pages_max }))
}

fn sealed(events: Vec<Option<Kind>>) -> Vec<v1::Sealed> {
    let frame = |(kind, index)| seal(v1::PrefillEvent { kind }.encode_to_vec(), index);
    events.into_iter().zip(0..).map(frame).collect()
}

/// The updates up to the first error, and whether there was one.
fn parse(frames: Vec<v1::Sealed>) -> (Vec<PrefillUpdate>, bool) {
    let (mut parser, count) = (Parser::new(EXPECTED), frames.len());
    let updates: Vec<_> = frames.into_iter().map_while(|frame| parser.take(frame).ok()).collect();
    let failed = updates.len() < count;
    (updates, failed)
}

fn flip(frame: &v1::Sealed, rng: &mut StdRng) -> Option<v1::Sealed> {
    let mut wire = frame.encode_to_vec();
    let at = rng.random_range(0..wire.len());
    wire[at] ^= rng.random_range(1..=u8::MAX);
    v1::Sealed::decode(&wire[..]).ok().filter(|flipped| flipped != frame)
}

#[test]
fn a_damaged_lost_or_repeated_frame_ends_the_call_and_changes_nothing_before_it() {
    let ready = |pages| Some(Kind::PagesReady(pages));
    let (scored, answered) = (output(1, &[], false), output(1, &[9], true));
    let call = sealed(vec![accepted(2), None, scored, ready(4), answered, ready(6), None]);
    let (want, failed) = parse(call.clone());
    assert!(
        !failed && matches!(&want[4], PrefillUpdate::Answered(answer) if answer.tokens[0].id == 9)
    );

    for seed in 0..SEEDS {
        let (mut rng, mut frames) = (StdRng::seed_from_u64(seed), call.clone());
        let at = rng.random_range(1..call.len() - 1);
        match rng.random_range(0..4) {
            0 => drop(frames.remove(at)),
            1 => frames.insert(at, call[at - 1].clone()),
            _ => {
                let Some(flipped) = flip(&call[at], &mut rng) else { continue };
                frames[at] = flipped;
            }
        }
        assert_eq!(parse(frames), (want[..at].to_vec(), true), "seed {seed}");
    }
}

#[test]
fn whatever_is_sent_only_a_whole_answer_and_real_pages_get_through() {
    let mut answers = 0;
    for seed in 0..SEEDS {
        let mut rng = StdRng::seed_from_u64(seed);
        let event = |at| match (at, rng.random_range(0..8)) {
            (0, 1..) | (_, 0) => accepted(rng.random_range(0..9)),
            (_, 1..=3) => Some(Kind::PagesReady(rng.random_range(0..8))),
            _ => {
                let tokens = vec![rng.random_range(0..12); rng.random_range(0..3)];
                output(rng.random_range(0..4), &tokens, rng.random())
            }
        };
        let mut frames = sealed((0..6).map(event).collect());
        frames
            .push(seal((0..rng.random_range(0..9)).map(|_| rng.random()).collect::<Vec<u8>>(), 6));

        let (mut ready, mut answered) = (0, false);
        for (at, update) in parse(frames).0.into_iter().enumerate() {
            let holds = match update {
                PrefillUpdate::Accepted(terms) => at == 0 && terms.read_pages_max > 0,
                _ if at == 0 => false,
                PrefillUpdate::Ready(now) => {
                    (std::mem::replace(&mut ready, now)..=6).contains(&now)
                }
                PrefillUpdate::Answered(Answer { scores, tokens, .. }) => {
                    answers += 1;
                    let is_whole = (scores.len(), tokens.len()) == (2, 1) && tokens[0].id < 10;
                    is_whole && !std::mem::replace(&mut answered, true)
                }
                PrefillUpdate::Nothing | PrefillUpdate::Started => true,
            };
            assert!(holds, "seed {seed}, frame {at}");
        }
    }
    assert!(answers > 0);
}

#[test]
fn pages_open_only_whole_and_in_their_own_place() {
    for seed in 0..SEEDS {
        let mut rng = StdRng::seed_from_u64(seed);
        let (transfer, first) = (rng.random(), rng.random_range(0..500));
        let range = v1::PageRange { transfer, first, count: rng.random_range(1..5) };
        let bytes: Vec<u8> = (0..range.count * 96).map(|_| rng.random()).collect();
        let frame = seal(bytes.clone(), seed_of(range));
        assert_eq!(open_pages(frame.clone(), range, 96), Ok(bytes.into()), "seed {seed}");
        for other in [
            v1::PageRange { transfer: rng.random(), ..range },
            v1::PageRange { first: first + 1, ..range },
            v1::PageRange { count: range.count + 1, ..range },
        ] {
            assert!(open_pages(frame.clone(), other, 96).is_err(), "seed {seed}");
        }
        if let Some(flipped) = flip(&frame, &mut rng) {
            assert_eq!(open_pages(flipped, range, 96), Err(Failure::Corrupt), "seed {seed}");
        }
    }
}
