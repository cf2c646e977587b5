//! Sampling at the edges of its settings, through a whole executor.

use baton_core::{LOGPROB_FLOOR, Request, SamplingParams, TokenId, TokenMask};

use crate::{
    Backend, Fixture, Limits, engine, greedy,
    harness::{Sequence, executor, plan, run},
};

const ALTERNATIVES: u32 = 5;

/// Settings that leave one candidate give the greedy tokens, with the same finite alternatives.
pub fn check_extreme_sampling(backend: &impl Backend, fixture: &Fixture) {
    let base = SamplingParams { logprobs: Some(ALTERNATIVES), ..SamplingParams::default() };
    let settings = [
        SamplingParams { temperature: 0.0, ..base.clone() },
        SamplingParams { temperature: 1e-4, ..base.clone() },
        SamplingParams { temperature: 1e-40, ..base.clone() },
        SamplingParams { top_p: 1e-9, ..base.clone() },
        SamplingParams { top_p: 1e-40, ..base.clone() },
        SamplingParams { top_k: 1, temperature: 2.0, ..base.clone() },
        SamplingParams { min_p: 1.0, ..base },
    ];
    let prompt = fixture.reference.cases[0].prompt();
    let requests = settings.iter().map(|x| Request { sampling: x.clone(), ..greedy(prompt, 12) });
    let mut engine = engine(backend, &fixture.model, Limits::new(8, 64, prompt.len() as u32 + 12));
    let completions = engine.complete(requests.collect()).expect("generating");

    // Tokens that tie for the top all survive, as they may where logits are rounded to bf16.
    let want = &completions[0].tokens;
    let tops: Vec<_> = want.iter().map(|x| &x.logprobs.as_ref().expect("asked for").top).collect();
    let untied = tops.iter().take_while(|top| top[0].1 > top[1].1).count();
    assert!(untied > 0, "{}: the first token is a tie", fixture.name);
    for top in tops {
        assert_eq!(top.len(), ALTERNATIVES as usize);
        assert!(top.iter().all(|(_, x)| *x > LOGPROB_FLOOR && *x <= 0.0), "{top:?}");
    }
    for (settings, got) in settings.iter().zip(&completions) {
        assert_eq!(got.tokens[..untied], want[..untied], "{}: {settings:?}", fixture.name);
    }
}

/// A mask binds its own row for one step, and leaves log-probabilities as they are.
pub fn check_masks(backend: &impl Backend, fixture: &Fixture) {
    let mut executor = executor(backend, &fixture.model, Limits::new(4, 64, 16));
    let mut sequences = [0, 1, 2, 3].map(|slot| Sequence::new(slot, [slot], fixture.excerpt(0, 9)));
    for (sequence, temperature) in sequences.iter_mut().zip([0.0, 0.0, 1.0, 1.0]) {
        let logprobs = Some(ALTERNATIVES);
        sequence.sampling =
            SamplingParams { temperature, logprobs, top_p: 0.01, ..Default::default() };
    }
    let free =
        run(&mut executor, &plan(&mut sequences.clone()), None, &[]).remove(0).tokens.remove(0);
    let top = free.logprobs.expect("they were asked for").top;

    let last = fixture.model.decoder.vocab_size as TokenId - 1;
    let masks = [mask(1, &[top[2].0, top[4].0]), mask(2, &[last]), mask(3, &[3])];
    let outputs = run(&mut executor, &plan(&mut sequences), None, &masks);
    for (output, want) in outputs.iter().zip([top[0].0, top[2].0, last, 3]) {
        let logprobs = output.tokens[0].logprobs.as_ref().expect("they were asked for");
        assert_eq!((output.tokens[0].id, &logprobs.top), (want, &top), "{}", fixture.name);
        assert!((LOGPROB_FLOOR..=0.0).contains(&logprobs.chosen), "{logprobs:?}");
    }
    let next = run(&mut executor, &plan(&mut sequences), None, &[]).remove(1).tokens.remove(0);
    assert_eq!(next.id, next.logprobs.expect("they were asked for").top[0].0, "the mask lingers");
}

/// With no more words than `tokens` need.
pub(crate) fn mask(row: usize, tokens: &[TokenId]) -> TokenMask {
    let mut allowed = vec![0; tokens.iter().max().map_or(0, |&id| id as usize / 32 + 1)];
    tokens.iter().for_each(|&id| allowed[id as usize / 32] |= 1 << (id % 32));
    TokenMask { row, node: 0, allowed }
}
