use baton_core::{Logprobs, LogprobsMode, SamplingParams, SlotId, StepPlan, TokenMask};

use super::rig;
use crate::{
    layers::Logits,
    rig::{noise, row},
    runtime::Buffer,
    sampler::{Exchange, Sampler},
    step::Limits,
};

const ROWS: usize = 48;
const PROMPT: u32 = 30;

fn settings(index: usize, logprobs_mode: LogprobsMode) -> SamplingParams {
    let logprobs = [None, Some(0), Some(3), Some(20), None][index % 5];
    let base = SamplingParams {
        seed: u64::MAX / (index as u64 + 1),
        logprobs,
        logprobs_mode,
        ..Default::default()
    };
    match index % 12 {
        0 => SamplingParams { temperature: 0.0, ..base },
        1 => base,
        2 => SamplingParams { temperature: 0.8, top_p: 0.95, ..base },
        3 => SamplingParams { temperature: 2.0, top_p: 0.1, ..base },
        4 => SamplingParams { top_k: 20, ..base },
        5 => SamplingParams { top_k: 900, top_p: 0.5, min_p: 0.001, ..base },
        6 => SamplingParams { min_p: 0.3, ..base },
        7 => SamplingParams { temperature: 0.0, repetition_penalty: 3.0, ..base },
        8 => SamplingParams {
            temperature: 0.2,
            frequency_penalty: 1.0,
            presence_penalty: 2.0,
            ..base
        },
        9 => SamplingParams { logit_bias: vec![(7, 100.0), (9, 100.0), (11, -100.0)], ..base },
        10 => SamplingParams { temperature: 1e-4, top_k: u32::MAX, ..base },
        _ => SamplingParams { top_p: 1e-9, ..base },
    }
}

#[track_caller]
fn assert_close(got: &Logprobs, want: &Logprobs, mode: LogprobsMode) {
    let ids = |logprobs: &Logprobs| logprobs.top.iter().map(|x| x.0).collect::<Vec<_>>();
    assert_eq!(ids(got), ids(want));
    let mut pairs =
        got.top.iter().zip(&want.top).map(|(a, b)| (a.1, b.1)).chain([(got.chosen, want.chosen)]);
    // Processed values are divided by the temperature, so they can be too large for a fixed bound.
    let relative = if mode == LogprobsMode::RawLogprobs { 0.0 } else { 1e-6 };
    assert!(
        pairs.all(|(got, want)| (got - want).abs() < 1e-4f32.max(relative * want.abs())),
        "{got:?} is not {want:?}"
    );
}

/// The logits come from bf16, so they have many ties. They stay the same from step to step, so
/// penalties have to move the choice.
fn check(vocab: usize, mode: LogprobsMode) {
    let rig = rig(false);
    let (stream, stride) = (&rig.stream, vocab.next_multiple_of(64));
    let limits = Limits::plain(ROWS, ROWS, 0, vocab);
    let mut sampler = Sampler::new(&rig.loader, &limits).unwrap();
    let mut exchange = Exchange::new(stream.gpu(), &limits).unwrap();
    let mut values: Vec<f32> = noise(5, ROWS * stride, 1.5).into_iter().map(f32::from).collect();
    values.chunks_mut(stride).for_each(|row| row[vocab..].fill(1e9));
    let logits_of = |index: usize| &values[index * stride..][..vocab];

    let mut plan = StepPlan {
        rows: (0..ROWS).map(|slot| row(slot, 0, 1, [])).collect(),
        ..Default::default()
    };
    for index in 0..ROWS {
        let top = baton_cpu::logprobs(logits_of(index), 0, 5).top.into_iter().map(|x| x.0);
        let history: Vec<_> = (0..PROMPT - 2).chain(top).collect();
        let (banned, min_tokens) =
            (&history[PROMPT as usize - 2..], if index % 7 == 0 { 6 } else { 0 });
        plan.setups.push(
            SlotId(index as u32),
            &settings(index, mode),
            &history,
            PROMPT,
            banned,
            min_tokens,
        );
    }
    let mut oracles: Vec<_> =
        (0..ROWS).map(|index| baton_cpu::Sampler::new(&plan.setups, index)).collect();
    let masks: Vec<_> = (0..ROWS)
        .step_by(11)
        .map(|row| TokenMask { row, node: 0, allowed: vec![0x8421; 5] })
        .collect();

    let on_device = Buffer::holding(stream, &values).unwrap();
    let slots = Buffer::zeroed(stream, ROWS * 8).unwrap();
    for position in PROMPT + 3..PROMPT + 12 {
        let places = Buffer::holding(stream, &[[position - 1, 0, 0, 0]; ROWS]).unwrap();
        let logits = Logits {
            values: on_device.address(),
            stride,
            places: places.address(),
            // Only the nodes of trees read it.
            step: slots.address(),
            slots: slots.address(),
        };
        sampler.begin(stream, &plan, &mut exchange).unwrap();
        sampler.sample(stream, logits, &masks, &mut exchange).unwrap();
        let pending: Vec<[u32; 2]> = slots.read(stream, 0, ROWS).unwrap();
        for (index, (output, oracle)) in exchange.output().rows.iter().zip(&mut oracles).enumerate()
        {
            let mask = masks.iter().find(|mask| mask.row == index).map(|mask| &mask.allowed[..]);
            let (got, want) = (&output.tokens[0], oracle.sample(logits_of(index), position, mask));
            let label = format!("{mode:?}, vocabulary {vocab}, position {position}, row {index}");
            assert_eq!((got.id, pending[index][1]), (want.id, want.id), "{label}");
            assert_eq!(got.logprobs.is_some(), want.logprobs.is_some(), "{label}");
            got.logprobs
                .iter()
                .zip(&want.logprobs)
                .for_each(|(got, want)| assert_close(got, want, mode));
            oracle.accept(want.id);
        }
        plan.setups = Default::default();
    }
}

#[test]
fn the_sampler_chooses_what_the_cpu_does() {
    check(301, LogprobsMode::RawLogprobs);
    check(128_255, LogprobsMode::RawLogprobs);
}

#[test]
fn the_sampler_reports_what_the_cpu_does_in_every_mode() {
    use LogprobsMode::*;
    [ProcessedLogprobs, RawLogits, ProcessedLogits].into_iter().for_each(|mode| check(301, mode));
    check(128_255, ProcessedLogprobs);
}
