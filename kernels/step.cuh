// One step's description, as crates/cuda/src/step.rs lays it out, and the state that outlives it.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;

// In place of a position or a token that only the slot knows.
constexpr int FROM_SLOT = -1;

struct Slot {
    int length;   // positions whose keys and values are in its pages
    int pending;  // the token that it sampled last
};

struct Row {
    int slot;
    int first_token;  // in the step
    int tokens;
    int start;  // its first position; begin_step resolves FROM_SLOT
    int first_new_page;
    int new_pages;
    int new_pages_at;  // in words from the start of the step
    int nodes_at;      // the same; 0 unless the row is a tree
};

struct Node {
    int parent;  // in the row; the root is its own
    int depth;
};

// A page that is put together for one branch of a tree.
struct ForkPage {
    int slot;
    int from[PAGE_TOKENS];  // where in the slot's pages each token was written; negative for zeros
};

struct Token {
    int id;  // or FROM_SLOT
    int row;
};

// A piece of attention work, done once for each KV head. Queries are numbered
// (position - start) * GROUP + head, so that the heads which share keys share a tile.
struct alignas(16) AttentionItem {
    int start;  // the host writes the row's index, and begin_step the row's first position
    int slot;
    int first_token;  // in the step: where a token at `start` would be, were it in this run
    int first_query;
    int queries;
    unsigned short segment;   // the only one to do, when segments > 0
    unsigned short segments;  // how many items share these queries; 0 when this one has all the keys
    int first_partial;
    int fork;  // unless negative, the fork pages from this one stand in for those from `start` on
};

struct alignas(16) Step {
    int num_items, num_rows, num_tokens, num_logits;
    int rows_at, tokens_at, logits_at, states_at;
    int num_forks, forks_at;
    // Those for the tokens that logits follow: the first `num_items` again, or the ones after them.
    int first_logit_item, num_logit_items;

    template <typename T>
    DEVICE T* at(int words) { return (T*)((int*)this + words); }
    DEVICE AttentionItem* items() { return (AttentionItem*)(this + 1); }
    DEVICE Row* rows() { return at<Row>(rows_at); }
    DEVICE Token* tokens() { return at<Token>(tokens_at); }
    // For each row of logits, the step's token that it follows.
    DEVICE int* logit_tokens() { return at<int>(logits_at); }
    // For each token of a drafter, the row that has its state.
    DEVICE int* states() { return at<int>(states_at); }
    DEVICE ForkPage* forks() { return at<ForkPage>(forks_at); }
    DEVICE Node* nodes(const Row& tree) { return at<Node>(tree.nodes_at); }
};

// Where a token of the step belongs.
struct alignas(16) Place {
    int position;
    int page;        // negative for padding
    int clear_tail;  // whether it must zero the values after it in its page
    int in_page;     // which a tree's node has by its index, not by its position
};
