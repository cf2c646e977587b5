use baton_core::{Request, RequestLimits, SamplingParams};

const LIMITS: RequestLimits = RequestLimits { pools: false, max_model_len: 100, vocab_size: 2000 };

/// Changes a valid request of 10 prompt tokens. `want` is the field at fault and part of the
/// message, or `None` if the request must still pass.
#[track_caller]
fn check(change: impl FnOnce(&mut Request), want: Option<(&str, &str)>) {
    let mut request = Request::new(vec![1; 10]);
    change(&mut request);
    match (request.validate(LIMITS), want) {
        (Ok(()), None) => {}
        (Err(got), Some((field, part))) if got.field == field && got.problem.contains(part) => {}
        (got, _) => panic!("got {got:?}, want {want:?}"),
    }
}

#[test]
fn the_prompt_must_leave_room_for_output() {
    let prompt = |len| move |request: &mut Request| *request = Request::new(vec![1; len]);
    check(prompt(0), Some(("prompt", "is empty")));
    check(prompt(99), None);
    check(prompt(100), Some(("prompt", "context of 100")));
    check(prompt(101), Some(("prompt", "has 101 tokens")));
    check(|r| r.prompt_len = 11, Some(("prompt", "but has 10")));
}

#[test]
fn token_counts_must_fit_the_context_and_each_other() {
    check(|r| r.max_tokens = Some(90), None);
    check(|r| r.max_tokens = Some(91), Some(("max_tokens", "leaves 90")));
    check(|r| r.max_tokens = Some(u32::MAX), Some(("max_tokens", "leaves 90")));
    check(|r| r.max_tokens = Some(0), Some(("max_tokens", "at least 1")));
    check(|r| r.min_tokens = 90, None);
    check(|r| r.min_tokens = 91, Some(("min_tokens", "0 to 90")));
    check(|r| (r.min_tokens, r.max_tokens) = (6, Some(5)), Some(("min_tokens", "0 to 5")));
    check(|r| (r.prompt_len, r.max_tokens) = (5, Some(5)), None);
    check(|r| (r.prompt_len, r.max_tokens) = (4, Some(5)), Some(("resume_token_ids", "allows 5")));
    check(|r| r.tokens = vec![1; 101], Some(("resume_token_ids", "allows 90")));
}

#[test]
fn a_prompt_that_is_only_scored_may_fill_the_context() {
    let scored = |len| {
        let request = Request::new(vec![1; len]);
        move |r: &mut Request| {
            *r = Request { max_tokens: Some(0), prompt_logprobs: true, ..request }
        }
    };
    check(scored(100), None);
    check(scored(101), Some(("prompt", "context of 100")));
}

#[test]
fn every_token_id_must_be_in_the_vocabulary() {
    for id in [1999, 2000, u32::MAX] {
        let want = |field| (id != 1999).then_some((field, "below 2000"));
        check(|r| r.tokens[9] = id, want("prompt"));
        check(|r| r.tokens.push(id), want("resume_token_ids"));
        check(|r| r.stop_tokens = vec![id], want("stop_token_ids"));
        check(|r| r.sampling.logit_bias = vec![(id, 1.0)], want("logit_bias"));
    }
}

#[test]
fn every_float_must_be_finite_and_in_range() {
    #[track_caller]
    fn range(field: &str, set: fn(&mut SamplingParams, f32), good: &[f32], bad: &[f32]) {
        for &value in good {
            check(|r| set(&mut r.sampling, value), None);
        }
        for &value in bad.iter().chain(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]) {
            check(|r| set(&mut r.sampling, value), Some((field, &format!("not {value}"))));
        }
    }
    range("temperature", |s, v| s.temperature = v, &[0.0, 1e-40, 100.0], &[-0.1]);
    range("top_p", |s, v| s.top_p = v, &[1e-9, 1.0], &[0.0, 1.1]);
    range("min_p", |s, v| s.min_p = v, &[0.0, 1.0], &[-0.1, 1.1]);
    range("repetition_penalty", |s, v| s.repetition_penalty = v, &[0.5, 2.0], &[0.0, 1e-40, 1e38]);
    range("frequency_penalty", |s, v| s.frequency_penalty = v, &[-2.0, 2.0], &[-2.1, 2.1]);
    range("presence_penalty", |s, v| s.presence_penalty = v, &[-2.0, 2.0], &[-2.1, 2.1]);
    range("logit_bias", |s, v| s.logit_bias = vec![(1, v)], &[-100.0, 100.0], &[-101.0, 101.0]);
}

#[test]
fn lists_are_bounded() {
    let biases = |count| (0..count).map(|id| (id, 1.0)).collect();
    check(|r| r.sampling.logit_bias = biases(1024), None);
    check(|r| r.sampling.logit_bias = biases(1025), Some(("logit_bias", "at most 1024")));
    check(|r| r.sampling.logit_bias = vec![(3, 1.0); 2], Some(("logit_bias", "token 3 twice")));
    check(|r| r.stop_tokens = (0..256).collect(), None);
    check(|r| r.stop_tokens = (0..257).collect(), Some(("stop_token_ids", "at most 256")));
    check(|r| r.sampling.logprobs = Some(20), None);
    check(|r| r.sampling.logprobs = Some(21), Some(("logprobs", "0 to 20")));
}

#[test]
fn a_tiny_vocabulary_must_leave_something_to_choose() {
    let field = |request: Request| {
        request.validate(RequestLimits { vocab_size: 3, ..LIMITS }).err().map(|error| error.field)
    };
    let stops = |stop_tokens| Request { min_tokens: 1, stop_tokens, ..Request::new(vec![1]) };
    assert_eq!(field(stops(vec![0, 1, 1])), None);
    assert_eq!(field(stops(vec![0, 1, 2])), Some("min_tokens"));
    let sampling = SamplingParams { logprobs: Some(4), ..SamplingParams::default() };
    assert_eq!(field(Request { sampling, ..Request::new(vec![1]) }), Some("logprobs"));
}
