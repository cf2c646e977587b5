//! The sampler as a pure function of logits.

use baton_core::{
    LOGPROB_FLOOR, LogprobsMode, SamplingParams, SlotId, SlotSetups, TokenId, noise::Noise,
};
use baton_cpu::{Sampler, logprobs};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

/// After the prompt `[0]` and the output `[1, 1]`; token 2 stops, but not before 4 of output.
fn sampler(params: &SamplingParams) -> Sampler {
    let mut setups = SlotSetups::default();
    setups.push(SlotId(0), params, &[0, 1, 1], 1, &[2], 4);
    Sampler::new(&setups, 0)
}

fn with(change: impl FnOnce(&mut SamplingParams)) -> SamplingParams {
    let mut params = SamplingParams::default();
    change(&mut params);
    params
}

fn greedy(change: impl FnOnce(&mut SamplingParams)) -> SamplingParams {
    SamplingParams { temperature: 0.0, ..with(change) }
}

/// The share of many positions, all past the ban, at which each token is chosen.
fn shares(params: &SamplingParams, logits: &[f32]) -> Vec<f32> {
    const DRAWS: u32 = 20_000;
    let (sampler, mut counts) = (sampler(params), vec![0; logits.len()]);
    (5..5 + DRAWS).for_each(|at| counts[sampler.sample(logits, at, None).id as usize] += 1);
    counts.iter().map(|&count| count as f32 / DRAWS as f32).collect()
}

#[track_caller]
fn check(params: SamplingParams, logits: &[f32], survivors: &[usize]) {
    let shares = shares(&params, logits);
    assert_eq!((0..logits.len()).filter(|&i| shares[i] > 0.0).collect::<Vec<_>>(), survivors);
}

#[test]
fn biases_come_before_penalties() {
    check(greedy(|_| {}), &[1.0, 3.0, 3.0], &[1]); // the lowest id among equals
    check(greedy(|p| p.logit_bias = vec![(0, 2.5)]), &[1.0, 3.0, 3.0], &[0]);
    check(greedy(|p| p.repetition_penalty = 2.0), &[3.0, 3.0, 1.6], &[2]); // prompt and output
    check(greedy(|p| p.repetition_penalty = 2.0), &[-1.0, -1.0, -1.9], &[2]);
    check(greedy(|p| p.frequency_penalty = 0.6), &[2.0, 3.0, 1.9], &[0]); // twice, and output only
    check(greedy(|p| p.presence_penalty = 0.6), &[2.0, 3.0, 1.9], &[1]); // once
    check(greedy(|p| p.presence_penalty = 1.1), &[2.0, 3.0, 1.9], &[0]);
    let both = greedy(|p| (p.logit_bias, p.repetition_penalty) = (vec![(0, 2.0)], 2.0));
    check(both, &[2.0, 0.0, 2.5], &[2]);
}

#[test]
fn truncation_keeps_ties_and_applies_in_order() {
    let logits = [0.1f32, 0.4, 0.2, 0.2, 0.06, 0.04].map(f32::ln);
    check(with(|p| p.top_k = 1), &logits, &[1]);
    check(with(|p| p.top_k = 2), &logits, &[1, 2, 3]);
    check(with(|p| p.top_k = u32::MAX), &logits, &[0, 1, 2, 3, 4, 5]);
    check(with(|p| p.top_p = 0.39), &logits, &[1]);
    check(with(|p| p.top_p = 0.41), &logits, &[1, 2, 3]);
    check(with(|p| p.top_p = 0.81), &logits, &[0, 1, 2, 3]);
    check(with(|p| p.min_p = 0.2), &logits, &[0, 1, 2, 3]);
    check(with(|p| (p.min_p, p.temperature) = (0.2, 0.5)), &logits, &[1, 2, 3]);
    check(with(|p| (p.top_k, p.top_p) = (3, 0.45)), &logits, &[1]); // of the weight that is left
    check(with(|p| (p.min_p, p.top_p) = (0.4, 0.45)), &logits, &[1]);
    check(with(|p| p.top_p = 0.5), &[1.0, 1.0, 1.0], &[0, 1, 2]);
}

#[test]
fn extreme_values_choose_a_real_token() {
    for temperature in [0.0, 1e-40, 1e-5, 1e-4] {
        check(with(|p| p.temperature = temperature), &[-1e30, 80.0, 79.9], &[1]);
    }
    check(with(|p| p.top_p = f32::MIN_POSITIVE), &[0.0, 0.1, 0.0], &[1]);
    check(with(|p| p.temperature = f32::MAX), &[0.0, 50.0, NAN], &[0, 1]);
    check(with(|p| p.repetition_penalty = 1e-40), &[1.0, -1.0, 9.0], &[0]);
    check(with(|p| p.top_p = 0.99), &[NAN, 1.0, 1.0], &[1, 2]);
    check(with(|p| p.top_k = 2), &[0.0, INF, 1.0], &[1]);
    check(with(|p| p.top_p = 0.5), &[NAN; 3], &[0]);
}

#[test]
fn tokens_are_drawn_in_proportion_to_their_weight() {
    let logits = [0.5f32, 0.3, 0.15, 0.05].map(f32::ln);
    let cases = [
        (with(|_| {}), [0.5, 0.3, 0.15, 0.05]),
        (with(|p| p.temperature = 0.5), [0.685, 0.247, 0.062, 0.007]),
        (with(|p| p.top_p = 0.7), [0.625, 0.375, 0.0, 0.0]),
    ];
    for (params, want) in cases {
        let got = shares(&params, &logits);
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 0.012), "{got:?}");
    }
}

#[test]
fn masks_bans_and_accepted_tokens_apply() {
    let mut logits = [0.0; 40];
    (logits[1], logits[2], logits[35]) = (4.0, 5.0, 3.0);
    let mut sampler = sampler(&greedy(|p| p.presence_penalty = 1.5));
    let choose = |sampler: &Sampler, at, mask| sampler.sample(&logits, at, mask).id;
    assert_eq!(choose(&sampler, 4, None), 35); // the stop token is still banned
    assert_eq!(choose(&sampler, 5, None), 2);
    assert_eq!(choose(&sampler, 5, Some(&[1 << 9, 1 << 3])), 35);
    assert_eq!(choose(&sampler, 5, Some(&[1 << 9])), 9); // a missing word allows nothing
    sampler.accept(35);
    assert_eq!(choose(&sampler, 4, None), 1);
}

#[test]
fn log_probabilities_are_raw_ordered_and_finite() {
    let logits = [0.25f32, 0.5, 0.25, 0.0].map(f32::ln);
    let params = with(|p| (p.logprobs, p.top_p, p.logit_bias) = (Some(20), 0.01, vec![(2, 50.0)]));
    let token = sampler(&params).sample(&logits, 9, None);
    let got = token.logprobs.unwrap();
    assert_eq!(token.id, 2);
    assert_eq!(got.top.iter().map(|x| x.0).collect::<Vec<_>>(), [1, 0, 2, 3]);
    assert!((got.chosen - logits[2]).abs() < 1e-6);
    assert_eq!(got.top[3].1, LOGPROB_FLOOR);

    for logits in [[NAN, 0.0], [INF, 0.0], [-INF; 2], [NAN; 2], [f32::MIN, f32::MAX]] {
        let got = logprobs(&logits, 0, 2);
        assert!(got.chosen.is_finite() && got.top.iter().all(|x| x.1.is_finite()), "{got:?}");
    }
}

/// The definition, by comparing every token with every other.
fn by_definition(params: &SamplingParams, logits: &[f32], position: u32) -> TokenId {
    let max = logits.iter().copied().fold(-INF, f32::max);
    let scaled = |token: usize| (logits[token] - max) / params.temperature;
    let weight = |token: usize| f64::from(scaled(token)).exp();
    let heavier = |among: &[usize], token: usize| -> Vec<f64> {
        among.iter().filter(|&&other| logits[other] > logits[token]).map(|&x| weight(x)).collect()
    };
    let mut left: Vec<_> =
        (0..logits.len()).filter(|&x| weight(x) >= params.min_p.into()).collect();
    let all = left.clone();
    left.retain(|&x| params.top_k == 0 || heavier(&all, x).len() < params.top_k as usize);
    let (all, total) = (left.clone(), left.iter().map(|&x| weight(x)).sum::<f64>());
    left.retain(|&x| heavier(&all, x).iter().sum::<f64>() < f64::from(params.top_p) * total);
    let score = |&x: &usize| scaled(x) + Noise::new(params.seed, position).gumbel(x as u32);
    left.into_iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap() as TokenId
}

#[test]
fn selection_chooses_what_the_definition_does() {
    for seed in 0..1200 {
        let noise = Noise::new(seed, 0);
        // In steps of a quarter, so that many tie.
        let logits: Vec<_> = (0..200).map(|x| (noise.gumbel(x) * 4.0).round() / 4.0).collect();
        let params = SamplingParams {
            seed,
            temperature: [0.3, 1.0, 2.5][seed as usize % 3],
            top_k: [0, 3, 40, 199][seed as usize % 4],
            top_p: [1.0, 0.97, 0.83, 0.51, 0.13][seed as usize % 5],
            min_p: [0.0, 0.0, 0.0, 0.0, 0.001, 0.05, 0.3][seed as usize % 7],
            ..SamplingParams::default()
        };
        let got = sampler(&params).sample(&logits, 7, None).id;
        assert_eq!(got, by_definition(&params, &logits, 7), "{params:?}");
    }
}

/// What is reported of each token, in the order of their ids.
fn reported(
    mode: LogprobsMode,
    params: &SamplingParams,
    logits: &[f32],
    position: u32,
    mask: Option<&[u32]>,
) -> Vec<f32> {
    let logprobs = Some(logits.len() as u32);
    let params = SamplingParams { logprobs, logprobs_mode: mode, ..params.clone() };
    let token = sampler(&params).sample(logits, position, mask);
    let mut scores = token.logprobs.unwrap();
    assert!(scores.top.is_sorted_by(|a, b| a.1 >= b.1), "{scores:?}");
    scores.top.sort_by_key(|&(id, _)| id);
    assert_eq!(scores.chosen, scores.top[token.id as usize].1);
    scores.top.into_iter().map(|(_, value)| value).collect()
}

#[test]
fn processed_log_probabilities_are_those_that_tokens_are_drawn_with() {
    let logits = [1.0, 2.5, 0.3, 2.0, -1.0, 1.7];
    for params in [
        with(|p| p.temperature = 0.6),
        with(|p| (p.temperature, p.top_k) = (1.7, 4)),
        with(|p| (p.top_p, p.frequency_penalty) = (0.8, 0.7)),
        with(|p| (p.min_p, p.repetition_penalty, p.logit_bias) = (0.2, 1.5, vec![(4, 3.0)])),
    ] {
        let got = reported(LogprobsMode::ProcessedLogprobs, &params, &logits, 5, None);
        for (logprob, share) in got.iter().zip(shares(&params, &logits)) {
            assert!((logprob.exp() - share).abs() < 0.01, "{params:?}: {got:?}");
            assert_eq!(*logprob == LOGPROB_FLOOR, share == 0.0, "{params:?}: {got:?}");
        }
    }
}

#[test]
fn each_mode_reports_its_own_stage_and_only_finite_values() {
    use LogprobsMode::*;
    const FLOOR: f32 = LOGPROB_FLOOR;
    let cooled = with(|p| (p.temperature, p.logit_bias) = (0.5, vec![(0, 2.0)]));
    let (logits, mask, half) = ([1.0, 3.0, 4.0, 5.0], Some(&[0b0111][..]), 0.5_f32.ln());
    // At position 3, token 2 is banned.
    assert_eq!(reported(RawLogits, &cooled, &logits, 3, mask), logits);
    assert_eq!(reported(ProcessedLogits, &cooled, &logits, 3, mask), [6.0, 6.0, FLOOR, FLOOR]);
    assert_eq!(reported(ProcessedLogprobs, &cooled, &logits, 3, mask), [half, half, FLOOR, FLOOR]);
    // A greedy request has no temperature and no truncation.
    let first = greedy(|p| p.top_k = 1);
    assert_eq!(reported(ProcessedLogits, &first, &logits, 3, None), [1.0, 3.0, FLOOR, 5.0]);
    assert_eq!(reported(RawLogits, &cooled, &[NAN, INF, -INF], 5, None), [FLOOR, f32::MAX, FLOOR]);
    for mode in [ProcessedLogprobs, ProcessedLogits] {
        assert_eq!(reported(mode, &cooled, &logits, 5, Some(&[])), [FLOOR; 4]);
        assert!(reported(mode, &cooled, &[NAN, INF, -INF], 5, None).iter().all(|x| x.is_finite()));
    }
}
