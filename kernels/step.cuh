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
};

struct Token {
    int id;  // or FROM_SLOT
    int row;
};

// A piece of attention work, done once for each KV head. Queries are numbered
// token * GROUP + head within their row, so that the heads which share keys share a tile.
struct alignas(16) AttentionItem {
    int start;  // the host writes the row's index, and begin_step the row's first position
    int slot;
    int first_token;  // the row's, in the step
    int first_query;
    int queries;
    int segment;   // the only one to do, when segments > 0
    int segments;  // how many items share these queries; 0 when this one has all the keys
    int first_partial;
};

struct alignas(16) Step {
    int num_items, num_rows, num_tokens, num_logits;
    int rows_at, tokens_at, logits_at, unused;

    template <typename T>
    DEVICE T* at(int words) { return (T*)((int*)this + words); }
    DEVICE AttentionItem* items() { return (AttentionItem*)(this + 1); }
    DEVICE Row* rows() { return at<Row>(rows_at); }
    DEVICE Token* tokens() { return at<Token>(tokens_at); }
    // For each row of logits, the step's token that it follows.
    DEVICE int* logit_tokens() { return at<int>(logits_at); }
};

// Where a token of the step belongs.
struct alignas(16) Place {
    int position;
    int page;        // negative for padding
    int clear_tail;  // whether it must zero the values after it in its page
    int unused;
};
