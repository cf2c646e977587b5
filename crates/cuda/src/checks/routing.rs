use super::{poisoned, rig};
use crate::{
    layers::moe::MoeShape,
    rig::{noise, random_bytes},
    runtime::{
        Buffer, Launch,
        kernels::{experts::Choice, route},
    },
};

const TOKENS: usize = 200;

/// The indices of the `count` highest scores, the earlier first among equals.
fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count].to_vec()
}

fn check(experts: usize, top_k: usize, groups: usize, kept: usize) {
    let rig = &rig(false);
    let bias: Vec<_> = random_bytes(2, experts).iter().map(|x| f32::from(x % 16) / 32.0).collect();
    let mut logits: Vec<_> = noise(1, TOKENS * experts, 1.0).iter().map(|x| x.to_f32()).collect();
    // The first token has only the biases to go by, so experts and groups tie.
    logits[..experts].fill(0.0);
    let [logits_at, bias_at] = [&logits, &bias].map(|x| Buffer::holding(&rig.stream, x).unwrap());
    let choices = poisoned(rig, TOKENS * top_k * size_of::<Choice>());
    let counts = Buffer::zeroed(&rig.stream, experts * 4).unwrap();
    let args = route::Args {
        logits: logits_at.address(),
        bias: None,
        score_bias: Some(bias_at.address()),
        expert_scales: None,
        live_tokens: None,
        choices: choices.address(),
        counts: counts.address(),
        groups: None,
        log: None,
        log_stride: 0,
        first_logged: 0,
        logged: 0,
        tokens: TOKENS as u32,
        stride: experts as u32,
        first_held: 0,
        held: experts as u32,
        expert_groups: groups as u32,
        kept_groups: kept as u32,
        normalize: true,
    };
    let kernel = rig.loader.ordered(MoeShape { hidden: 64, experts, top_k }.source(route::FILE));
    kernel.launch(&rig.stream, Launch::covering(32 * TOKENS, 128), &args).unwrap();
    let choices: Vec<Choice> = choices.read(&rig.stream, 0, TOKENS * top_k).unwrap();

    for (token, (logits, got)) in logits.chunks(experts).zip(choices.chunks(top_k)).enumerate() {
        let weights: Vec<_> = logits.iter().map(|&x| 1.0 / (1.0 + f64::from(-x).exp())).collect();
        let mut scores: Vec<_> =
            weights.iter().zip(&bias).map(|(x, &bias)| x + f64::from(bias)).collect();
        let of_group = |group: &[f64]| best(group, 2).into_iter().map(|at| group[at]).sum();
        let kept = best(&Vec::from_iter(scores.chunks(experts / groups).map(of_group)), kept);
        let dropped =
            scores.chunks_mut(experts / groups).enumerate().filter(|x| !kept.contains(&x.0));
        dropped.for_each(|(_, group)| group.fill(f64::NEG_INFINITY));
        let want = best(&scores, top_k);
        assert_eq!(Vec::from_iter(got.iter().map(|x| x.expert as usize)), want, "token {token}");
        let total: f64 = want.iter().map(|&expert| weights[expert]).sum();
        let is_close =
            |x: &Choice| (f64::from(x.weight) - weights[x.expert as usize] / total).abs() < 1e-5;
        assert!(got.iter().all(is_close), "token {token}");
    }
}

#[test]
fn experts_are_chosen_from_the_best_groups() {
    check(256, 8, 8, 4);
    check(200, 6, 5, 2);
    check(64, 3, 32, 7);
}
