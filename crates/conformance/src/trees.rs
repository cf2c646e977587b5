//! Each node of a tree gets the bits of a plain run along its path.

use baton_core::{
    DispatchTable, LOGPROB_FLOOR, PAGE_TOKENS, PageId, Row, RowInput, RowOutput, SampledToken,
    SamplingParams, SlotId, StepPlan, TREE_DEPTH_MAX, TREE_NODES_MAX, TableUpdate, TokenId,
    TokenMask, TokenTree,
};
use baton_engine::{DrafterInfo, Executor};

use crate::{Backend, Fixture, Limits, executor, run, sampling::mask};

/// Trees that a sequence verifies in a row, before it decodes plainly.
const TREES: usize = 3;
/// Room for the largest trees together.
const STEP_TOKENS: u32 = 400;
const PLAIN_STEPS: usize = 2;
/// Output before which the banned tokens may not be chosen; it ends inside the first tree.
const MIN_TOKENS: u32 = 3;

/// For each node but the root: its parent, and whether its token is the parent's pick.
type Shape = Vec<(u32, bool)>;

fn chain(drafts: u32, right: u32) -> Shape {
    (0..drafts).map(|parent| (parent, parent < right)).collect()
}

fn chains() -> Vec<Shape> {
    let deepest = TREE_DEPTH_MAX as u32 - 1;
    vec![chain(4, 4), chain(4, 0), chain(7, 3), chain(1, 1), chain(deepest, 20), chain(0, 0)]
}

fn branches() -> Vec<Shape> {
    let (o, x) = (true, false);
    // The path goes through every fourth node, so each one moves, and from far away.
    let largest =
        (1..TREE_NODES_MAX as u32).map(|node| (((node - 1) / 4 * 4).min(120), node % 4 == 0));
    vec![
        // A window of two rows, and two guesses of which the second holds.
        vec![(0, x), (0, x), (2, o), (0, x), (4, o), (0, o), (6, o)],
        // Breadth first.
        vec![(0, x), (0, o), (1, o), (2, x), (2, o), (3, o), (5, x), (5, o)],
        // Of two right children the first is taken, though the second leads further.
        vec![(0, x), (0, o), (2, x), (0, o), (4, o), (5, o)],
        // The first branch holds, and a later one parts from it.
        [chain(6, 6), vec![(2, x), (7, o), (0, x)]].concat(),
        // Nothing holds.
        vec![(0, x), (1, o), (0, x), (0, x)],
        // Two long branches.
        [chain(18, 0), vec![(0, o)], (19..37).map(|parent| (parent, o)).collect()].concat(),
        largest.collect(),
        chain(5, 2),
    ]
}

/// Verifies chains and trees of many shapes, side by side in one step, whose nodes lie on both
/// sides of position `edge`. Picks, tokens and log-probabilities must be those of plain steps, with
/// penalties, a ban that ends inside a tree and masks that differ from node to node, and so must the
/// plain steps that follow. A backend that takes no branches gets only the chains.
pub fn check_trees(backend: &impl Backend, fixture: &Fixture, edge: u32) {
    let branching = backend.takes_branches(fixture).then(|| (branches(), 4));
    for (shapes, nodes_per_draft) in [(chains(), 1)].into_iter().chain(branching) {
        let context = edge + (TREES * TREE_DEPTH_MAX + TREE_NODES_MAX) as u32;
        let info = DrafterInfo { nodes_per_draft, ..DrafterInfo::chain(TREE_DEPTH_MAX as u32 - 1) };
        let seqs = shapes.len() as u32;
        let limits = Limits {
            speculation: Some(info),
            ..Limits::new(seqs, context.max(STEP_TOKENS), context)
        };
        let config = limits.executor_config();
        let mut executor = executor(backend, &fixture.model, limits);
        let scripts = (0..seqs).map(|slot| {
            let pages = (0..context.div_ceil(PAGE_TOKENS as u32)).rev();
            let pages = pages.map(|page| PageId(page * seqs + slot)).collect();
            let prompt = fixture.excerpt(slot as usize, (edge - 1 - slot % 4) as usize);
            let shapes = shapes.iter().cycle().skip(slot as usize).take(TREES);
            Script::record(
                &mut executor,
                fixture,
                Place { slot: SlotId(slot), pages },
                prompt,
                shapes,
            )
        });
        let scripts: Vec<_> = scripts.collect();
        for graphs in [config.capture.clone(), Vec::new()] {
            backend.poison(&mut executor);
            replay(&mut executor, &scripts, &DispatchTable::new(graphs), fixture);
        }
    }
}

struct Place {
    slot: SlotId,
    pages: Vec<PageId>,
}

/// One sequence's rows, and what each must give.
struct Script {
    place: Place,
    sampling: SamplingParams,
    banned: Vec<TokenId>,
    vocab_size: TokenId,
    prompt_len: usize,
    tokens: Vec<TokenId>,
    /// Positions of `tokens` that the recording has computed.
    computed: usize,
    steps: Vec<(RowInput, RowOutput)>,
}

impl Script {
    fn record<'a>(
        executor: &mut impl Executor,
        fixture: &Fixture,
        place: Place,
        prompt: Vec<TokenId>,
        shapes: impl Iterator<Item = &'a Shape>,
    ) -> Self {
        let mut script = Self {
            sampling: settings(place.slot.0, &prompt),
            banned: prompt[..1].to_vec(),
            vocab_size: fixture.model.decoder.vocab_size as TokenId,
            place,
            prompt_len: prompt.len(),
            tokens: prompt.clone(),
            computed: 0,
            steps: Vec::new(),
        };
        script.record_plain(executor, RowInput::Chunk { start: 0, tokens: prompt });
        shapes.for_each(|shape| script.record_tree(executor, shape));
        for _ in 0..PLAIN_STEPS {
            let position_max = script.tokens.len() as u32 - 1;
            script.record_plain(executor, RowInput::Pending { position_max });
        }
        script
    }

    fn record_plain(&mut self, executor: &mut impl Executor, input: RowInput) {
        let tokens = vec![self.pick_after(executor, &[])];
        self.push(input, RowOutput { tokens, ..RowOutput::default() });
    }

    fn record_tree(&mut self, executor: &mut impl Executor, shape: &Shape) {
        let start = self.tokens.len() - 1;
        let mut tree = TokenTree::new(self.tokens[start]);
        let mut sampled = vec![self.pick_after(executor, &[])];
        for &(parent, is_right) in shape {
            let off_by = if is_right { 0 } else { tree.len() as TokenId };
            let node = tree.push(parent, (sampled[parent as usize].id + off_by) % self.vocab_size);
            let path = tree.path_to(node).into_iter().skip(1);
            let drafts: Vec<_> = path.map(|node| tree.tokens()[node as usize]).collect();
            sampled.push(self.pick_after(executor, &drafts));
        }
        let picks: Vec<_> = sampled.iter().map(|token| token.id).collect();
        let tokens =
            tree.accept(&picks).iter().map(|&node| sampled[node as usize].clone()).collect();
        let output = RowOutput { tokens, picks, ..RowOutput::default() };
        self.push(RowInput::Tree { start: start as u32, tree }, output);
    }

    fn push(&mut self, input: RowInput, output: RowOutput) {
        self.tokens.extend(output.tokens.iter().map(|token| token.id));
        self.steps.push((input, output));
    }

    /// What a plain step samples for the sequence if `drafts` were its next tokens.
    fn pick_after(&mut self, executor: &mut impl Executor, drafts: &[TokenId]) -> SampledToken {
        let all = [&self.tokens, drafts].concat();
        let (start, tokens) = (self.computed as u32, all[self.computed..].to_vec());
        // A recurrent state cannot go back to before the drafts, so it starts afresh each time.
        if executor.info().state_pages == 0 {
            self.computed = self.tokens.len() - 1;
        }
        let plan = self.starting(RowInput::Chunk { start, tokens }, &all);
        let masks = Vec::from_iter(self.mask_after(all[all.len() - 1], all.len() as u32 - 1));
        let token = run(executor, &plan, None, &masks).remove(0).tokens.remove(0);
        assert!(token.logprobs.as_ref().is_none_or(|logprobs| logprobs.chosen > LOGPROB_FLOOR));
        token
    }

    /// Every third sequence has masks, as if from a grammar, though not at every position.
    fn mask_after(&self, token: TokenId, position: u32) -> Option<TokenMask> {
        let allowed = (0..self.vocab_size).filter(|id| (id + token + position).is_multiple_of(3));
        let has_mask = self.place.slot.0 % 3 == 1 && !position.is_multiple_of(5);
        has_mask.then(|| mask(0, &Vec::from_iter(allowed)))
    }

    /// The masks of `input` as the plan's row `row`.
    fn masks(&self, row: usize, input: &RowInput) -> Vec<TokenMask> {
        let last = input.end_max() - 1;
        let (start, tree) = match input {
            RowInput::Tree { start, tree } => (*start, tree),
            _ => (last, &TokenTree::new(self.tokens[last as usize])),
        };
        let nodes = tree.tokens().iter().zip(tree.depths()).zip(0..);
        let own = |((&token, depth), node)| {
            Some(TokenMask { row, node, ..self.mask_after(token, start + depth)? })
        };
        nodes.filter_map(own).collect()
    }

    /// A step that sets the slot up for a sequence of `tokens`.
    fn starting(&self, input: RowInput, tokens: &[TokenId]) -> StepPlan {
        let tables = vec![TableUpdate { first: 0, pages: self.place.pages.clone() }];
        let row = Row { tables, ..self.row(input) };
        let mut plan = StepPlan { rows: vec![row], ..StepPlan::default() };
        let (slot, prompt_len) = (self.place.slot, self.prompt_len as u32);
        plan.setups.push(slot, &self.sampling, tokens, prompt_len, &self.banned, MIN_TOKENS);
        plan
    }

    fn row(&self, input: RowInput) -> Row {
        Row {
            slot: self.place.slot,
            input,
            tables: Vec::new(),
            state: Default::default(),
            score: Vec::new(),
            sample: true,
        }
    }
}

/// The banned token is favoured, and a few others with it, so that bans and penalties decide picks.
fn settings(slot: u32, prompt: &[TokenId]) -> SamplingParams {
    let others = (5..8).filter(|&id| id != prompt[0]).map(|id| (id, 28.0));
    let logit_bias = others.chain([(prompt[0], 30.0)]).collect();
    let base = SamplingParams { seed: slot.into(), logprobs: Some(slot % 3), ..Default::default() };
    match slot % 5 {
        0 => SamplingParams { frequency_penalty: 1.5, presence_penalty: 0.5, logit_bias, ..base },
        1 => SamplingParams {
            temperature: 0.0,
            repetition_penalty: 1.4,
            frequency_penalty: 2.0,
            logit_bias,
            ..base
        },
        2 => SamplingParams { temperature: 0.0, ..base },
        3 => SamplingParams { top_k: 40, top_p: 0.9, logprobs: None, ..base },
        _ => base,
    }
}

/// Every other sequence is a step behind, so that trees share their steps with plain rows.
fn replay(
    executor: &mut impl Executor,
    scripts: &[Script],
    graphs: &DispatchTable,
    fixture: &Fixture,
) {
    for script in scripts {
        let (input, want) = &script.steps[0];
        let plan = script.starting(input.clone(), &script.tokens[..script.prompt_len]);
        assert_eq!(run(executor, &plan, None, &script.masks(0, input))[0], *want);
    }
    for round in 1..=TREES + PLAIN_STEPS + 1 {
        let due = scripts.iter().enumerate().filter_map(|(index, script)| {
            Some((script, script.steps[1..].get((round - 1).checked_sub(index % 2)?)?))
        });
        let due: Vec<_> = due.collect();
        let rows = due.iter().map(|(script, (input, _))| script.row(input.clone())).collect();
        let plan = StepPlan { rows, ..StepPlan::default() };
        let graph = graphs.dispatch(plan.shape());
        let masks =
            due.iter().enumerate().flat_map(|(row, (script, (input, _)))| script.masks(row, input));
        let outputs = run(executor, &plan, Some(graph), &Vec::from_iter(masks));
        for (got, (script, (input, want))) in outputs.iter().zip(due) {
            let (name, slot) = (&fixture.name, script.place.slot);
            assert_eq!(got, want, "{name}: {slot:?} in round {round}, {input:?} in {graph:?}");
        }
    }
}
