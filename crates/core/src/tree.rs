//! Drafted tokens, in the form in which one step verifies them.

use crate::TokenId;

/// Nodes in one tree, the root included.
pub const TREE_NODES_MAX: usize = 128;
/// Every depth is below this; the root's is zero.
pub const TREE_DEPTH_MAX: usize = 32;

/// A sequence's pending token, which is node 0, and guesses at what follows it. A parent comes
/// before its children.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenTree {
    tokens: Vec<TokenId>,
    parents: Vec<u32>,
    depths: Vec<u32>,
}

#[expect(clippy::len_without_is_empty, reason = "a tree always has its root")]
impl TokenTree {
    pub fn new(root: TokenId) -> Self {
        Self { tokens: vec![root], parents: vec![0], depths: vec![0] }
    }

    /// Each of `drafts` is the child of the one before.
    pub fn chain(root: TokenId, drafts: &[TokenId]) -> Self {
        let mut tree = Self::new(root);
        drafts.iter().fold(0, |parent, &token| tree.push(parent, token));
        tree
    }

    /// Adds a node and returns it. Panics beyond [`TREE_NODES_MAX`] or [`TREE_DEPTH_MAX`].
    pub fn push(&mut self, parent: u32, token: TokenId) -> u32 {
        let depth = self.depths[parent as usize] + 1;
        assert!(self.len() < TREE_NODES_MAX, "the tree has too many nodes");
        assert!((depth as usize) < TREE_DEPTH_MAX, "the tree is too deep");
        self.tokens.push(token);
        self.parents.push(parent);
        self.depths.push(depth);
        self.len() as u32 - 1
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// The root is its own parent.
    pub fn parents(&self) -> &[u32] {
        &self.parents
    }

    pub fn depths(&self) -> &[u32] {
        &self.depths
    }

    /// Whether no node has two children.
    pub fn is_chain(&self) -> bool {
        self.depths[self.len() - 1] as usize == self.len() - 1
    }

    pub fn is_leaf(&self, node: u32) -> bool {
        !self.parents[1..].contains(&node)
    }

    /// The first child of `parent` that has `token`.
    pub fn child(&self, parent: u32, token: TokenId) -> Option<u32> {
        let is_it = |node: usize| self.parents[node] == parent && self.tokens[node] == token;
        (parent + 1..self.len() as u32).find(|&node| is_it(node as usize))
    }

    /// The nodes from the root to `node`, both included.
    pub fn path_to(&self, mut node: u32) -> Vec<u32> {
        let mut path = vec![0; self.depths[node as usize] as usize + 1];
        for step in path.iter_mut().rev() {
            *step = node;
            node = self.parents[node as usize];
        }
        path
    }

    /// The accepted path, given the sampler's pick at every node: from the root, on to the first
    /// child whose token is its parent's pick, for as long as there is one.
    pub fn accept(&self, picks: &[TokenId]) -> Vec<u32> {
        std::iter::successors(Some(0), |&node| self.child(node, picks[node as usize])).collect()
    }
}

/// What an executor must be built for to verify trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpeculationLimits {
    /// The most positions of a step that need logits; at least `max_num_seqs`.
    pub logits_max: u32,
    /// The nodes of the largest tree.
    pub nodes_max: u32,
    /// Whether any tree is more than a chain.
    pub branches: bool,
}
