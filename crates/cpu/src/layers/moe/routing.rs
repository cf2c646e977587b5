//! Which experts each token goes to, and how their outputs come together again.

use baton_model::{ExpertGroups, Router, Scoring, Tensor};

use crate::{Isa, group::ExpertRows, math, routes::Routes};

/// As in [`Router`].
pub(super) struct RoutingRule {
    top_k: usize,
    normalize: bool,
    /// With it, experts are scored by a sigmoid, and otherwise by a softmax.
    sigmoid_bias: Option<Vec<f32>>,
    groups: Option<ExpertGroups>,
    /// One for each expert.
    scales: Vec<f32>,
}

impl RoutingRule {
    pub fn new(router: &Router) -> Self {
        let experts = router.linear.outputs();
        Self {
            top_k: router.top_k,
            normalize: router.normalize,
            sigmoid_bias: match &router.scoring {
                Scoring::Softmax => None,
                Scoring::Sigmoid { bias } => Some(bias.to_f32()),
            },
            groups: router.groups,
            scales: router.expert_scales.as_ref().map_or(vec![1.0; experts], Tensor::to_f32),
        }
    }
}

pub(super) struct Routing {
    experts: usize,
    top_k: usize,
    /// `top_k` for each token, the highest score first.
    choices: Vec<Choice>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Choice {
    expert: usize,
    weight: f32,
}

impl Routing {
    /// `logits` is `[tokens, experts]`.
    pub fn new(isa: Isa, rule: &RoutingRule, logits: &[f32]) -> Self {
        let (experts, top_k) = (rule.scales.len(), rule.top_k);
        let mut choices = Vec::new();
        let (mut ranked, mut scores) = (Vec::with_capacity(experts), vec![0.0; experts]);
        for logits in logits.chunks_exact(experts) {
            scores.copy_from_slice(logits);
            for (score, bias) in scores.iter_mut().zip(rule.sigmoid_bias.iter().flatten()) {
                *score = math::sigmoid(*score) + bias;
            }
            ranked.clear();
            match rule.groups {
                Some(groups) => ranked.extend(experts_of_best_groups(&scores, groups)),
                None => ranked.extend(0..experts),
            }
            ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let chosen = &ranked[..top_k];
            isa.vectorize(
                #[inline(always)]
                || match rule.sigmoid_bias {
                    Some(_) => weigh_by_sigmoid(logits, chosen, rule.normalize, &mut choices),
                    None => weigh_by_softmax(logits, chosen, rule.normalize, &mut choices),
                },
            );
        }
        choices.iter_mut().for_each(|choice| choice.weight *= rule.scales[choice.expert]);
        Self { experts, top_k, choices }
    }

    pub fn record(&self, layer: usize, routes: &mut Routes) {
        routes.record(layer, self.top_k, self.choices.iter().map(|choice| choice.expert));
    }

    /// Gives every expert the rows of `x` that chose it, in their order.
    pub fn scatter(&self, x: &[f32], width: usize) -> ExpertRows {
        let mut groups = vec![Vec::new(); self.experts];
        for (row, choices) in x.chunks_exact(width).zip(self.choices.chunks(self.top_k)) {
            choices.iter().for_each(|choice| groups[choice.expert].extend_from_slice(row));
        }
        groups
    }

    /// For every expert, the tokens whose rows [`Self::scatter`] gives it.
    pub fn tokens(&self) -> Vec<Vec<usize>> {
        let mut groups = vec![Vec::new(); self.experts];
        for (index, choice) in self.choices.iter().enumerate() {
            groups[choice.expert].push(index / self.top_k);
        }
        groups
    }

    /// Makes each token's row of `out` the weighted sum of its `outputs`. The sum is in the order
    /// of the choices, so it does not depend on where an output was computed.
    pub fn combine(&self, outputs: &ExpertRows, width: usize, out: &mut Vec<f32>) {
        let mut outputs: Vec<_> = outputs.iter().map(|rows| rows.chunks_exact(width)).collect();
        out.clear();
        out.resize(self.choices.len() / self.top_k * width, 0.0);
        for (sum, choices) in out.chunks_exact_mut(width).zip(self.choices.chunks(self.top_k)) {
            for choice in choices {
                let output = outputs[choice.expert].next().expect("every row has its output");
                sum.iter_mut().zip(output).for_each(|(sum, x)| *sum += x * choice.weight);
            }
        }
    }
}

/// They ascend.
fn experts_of_best_groups(scores: &[f32], groups: ExpertGroups) -> impl Iterator<Item = usize> {
    let size = scores.len() / groups.count;
    let two_highest = |group: &[f32]| {
        let add = |[first, second]: [f32; 2], &x: &f32| [first.max(x), second.max(first.min(x))];
        group.iter().fold([f32::NEG_INFINITY; 2], add).iter().sum()
    };
    let sums: Vec<f32> = scores.chunks(size).map(two_highest).collect();
    let mut kept: Vec<_> = (0..groups.count).collect();
    kept.sort_by(|&a, &b| sums[b].total_cmp(&sums[a]));
    kept.truncate(groups.kept);
    kept.sort_unstable();
    kept.into_iter().flat_map(move |group| group * size..(group + 1) * size)
}

#[inline(always)]
fn weigh_by_sigmoid(logits: &[f32], chosen: &[usize], normalize: bool, choices: &mut Vec<Choice>) {
    let weight = |&expert: &usize| math::sigmoid(logits[expert]);
    let total = if normalize { chosen.iter().map(weight).sum() } else { 1.0 };
    choices.extend(chosen.iter().map(|x| Choice { expert: *x, weight: weight(x) / total }));
}

/// A softmax over the chosen experts if `normalize`, and else over all of them.
#[inline(always)]
fn weigh_by_softmax(logits: &[f32], chosen: &[usize], normalize: bool, choices: &mut Vec<Choice>) {
    let largest = logits[chosen[0]];
    let mut total = 0.0;
    if normalize {
        for &expert in chosen {
            total += math::exp(logits[expert] - largest);
        }
    } else {
        total = math::sum(
            logits,
            #[inline(always)]
            |logit| math::exp(logit - largest),
        );
    }
    for &expert in chosen {
        choices.push(Choice { expert, weight: math::exp(logits[expert] - largest) / total });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(logits: &[f32], top_k: usize, normalize: bool) -> Routing {
        let rule = RoutingRule {
            top_k,
            normalize,
            sigmoid_bias: None,
            groups: None,
            scales: vec![1.0; logits.len()],
        };
        Routing::new(Isa::best(), &rule, logits)
    }

    #[track_caller]
    fn check(odds: &[f32], normalize: bool, want: &[(usize, f32)]) {
        let logits: Vec<_> = odds.iter().map(|odds| odds.ln() + 90.0).collect();
        let got = route(&logits, want.len(), normalize).choices;
        assert_eq!(got.len(), want.len());
        for (got, &(expert, weight)) in got.iter().zip(want) {
            assert!(got.expert == expert && (got.weight - weight).abs() < 1e-5, "{got:?}");
        }
    }

    #[test]
    fn the_heaviest_experts_are_chosen_and_the_lower_index_among_equals() {
        check(&[1.0, 3.0, 2.0, 4.0], false, &[(3, 0.4), (1, 0.3)]);
        check(&[1.0, 2.0, 0.5, 6.0], true, &[(3, 0.75), (1, 0.25)]);
        check(&[2.0, 2.0, 4.0, 2.0], false, &[(2, 0.4), (0, 0.2), (1, 0.2)]);
        check(&[1.0; 40], true, &[(0, 0.5), (1, 0.5)]);
        check(&[1.0, 3.0], false, &[(1, 0.75), (0, 0.25)]); // all of them
    }

    #[test]
    fn a_sigmoid_bias_changes_the_choice_but_not_the_weights() {
        let sigmoid_bias = Some(vec![0.0, 0.4, 0.0]);
        let rule = RoutingRule {
            top_k: 2,
            normalize: true,
            sigmoid_bias,
            groups: None,
            scales: vec![3.0; 3],
        };
        // The sigmoids are 1/2, 1/4 and 3/4.
        let got = Routing::new(Isa::best(), &rule, &[1.0, 1.0 / 3.0, 3.0].map(f32::ln)).choices;
        assert_eq!([got[0].expert, got[1].expert], [2, 1]);
        assert!((got[0].weight - 2.25).abs() + (got[1].weight - 0.75).abs() < 1e-5, "{got:?}");
    }

    #[test]
    fn groups_are_ranked_by_their_two_best_scores_and_the_lower_index_among_equals() {
        let kept = |scores: [[f32; 3]; 3], kept| -> Vec<_> {
            experts_of_best_groups(scores.as_flattened(), ExpertGroups { count: 3, kept }).collect()
        };
        // The first has the best score, and the second the best total.
        assert_eq!(kept([[9.0, 0.0, 0.0], [4.0, 4.0, 4.0], [5.0, -9.0, 5.0]], 1), [6, 7, 8]);
        assert_eq!(kept([[1.0; 3], [1.0; 3], [2.0; 3]], 2), [0, 1, 2, 6, 7, 8]);
    }

    #[test]
    fn logits_that_are_not_numbers_still_choose_distinct_experts() {
        let choices = route(&[f32::NAN; 3], 2, true).choices;
        assert_eq!([choices[0].expert, choices[1].expert], [0, 1]);
    }

    #[test]
    fn outputs_are_added_in_the_order_of_the_choices() {
        let mut routing = route(&[0.0, 1.0, 2.0], 3, true);
        routing.choices.iter_mut().for_each(|choice| choice.weight = 1.0);
        let mut sum = vec![f32::NAN];
        // In the order of the experts, the large ones would swallow the 1.
        routing.combine(&vec![vec![1.0], vec![-1e9], vec![1e9]], 1, &mut sum);
        assert_eq!(sum, [1.0]);
    }
}
