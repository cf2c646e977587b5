// One step's description, as crates/cuda/src/step/encode.rs lays it out, and the state that outlives it.
#pragma once
#include "common/common.cuh"

constexpr int PAGE_TOKENS = 16;

// In place of a position or a token that only the slot knows.
constexpr int FROM_SLOT = -1;

SHARED struct Slot {
    int length;   // positions whose keys and values are in its pages
    int pending;  // the token that it sampled last
};

SHARED struct Row {
    int slot;
    int first_token;  // in the step
    int tokens;
    int start;  // its first position; begin_step resolves FROM_SLOT
    int nodes_at;  // in words from the start of the step; 0 unless the row is a tree
    // The rest is for recurrent states.
    int committed;          // how many of its tokens may enter a stored state
    int read_at, write_at;  // new pages, in words from the start of the step; 0 if there are none
    int base, next_base;    // the boundaries of its slot's state before and after it, which begin_states finds

    DEVICE int end() const { return start + tokens; }
    // These two hold for a tree only if it is a chain.
    DEVICE int position_of(int token) const { return start + token - first_token; }
    DEVICE int token_at(int position) const { return first_token + position - start; }
};

// Pages for a run of entries of one page table.
SHARED struct NewPages {
    u32 first_entry;  // among those of all groups and slots
    int count;
    int pages_at;  // in words from the start of the step
};

struct Node {
    int parent;  // in the row; the root is its own
    int depth;
};

// A page that is put together for one branch of a tree.
SHARED struct ForkPage {
    int slot;
    int from[PAGE_TOKENS];  // where in the slot's pages each token was written; negative for zeros
};

struct Token {
    int id;  // or FROM_SLOT
    int row;
};

// What images do to a token.
SHARED struct ImageToken {
    int feature_row;  // negative unless it is a placeholder
    int lags[3];      // how far its time, its row and its column lie behind its position
    int image_end;    // the position after its image, if the image's tokens see each other; otherwise 0
};

// A piece of attention work, done once for each KV head. Queries are numbered
// (position - start) * GROUP + head, so that the heads which share keys share a tile.
//
// A bundle is an item with the queries of several others, its sharers, for tiles that are the same pages in all
// of them. Each sharer then has the tiles that are left of that segment. It is listed once for each of its tokens.
SHARED struct alignas(16) AttentionItem {
    int start;  // the host writes the row's index, and begin_step the row's first position
    int slot;
    int first_token;  // in the step: where a token at `start` would be, were it in this run
    int first_query;
    unsigned short queries;
    unsigned short part_tiles;  // parts start at multiples of this: a tile or a segment
    unsigned short part;        // the only one to do, when parts > 0
    unsigned short parts;       // how many items share these queries; 0 when this one has all the keys
    int first_partial;
    int fork;  // unless negative, the fork pages from this one stand in for those from `start` on
    int first_tile, tiles;       // of its part, counted from the start of the first part
    int sharer;                  // in the list: a bundle's first sharer, or a sharer's next; otherwise negative
    unsigned short tiles_after;  // those of the sharers from that one on
    unsigned short seat;         // where a sharer's queries start among its bundle's
};

// The items of one launch of attention. A unit is one item for one KV head.
SHARED struct ItemList {
    int first, units;
    int first_units_at;  // for each block, the unit that it starts with; if this is 0, block i starts with unit i
    int next_units_at;   // for each unit, the one that its block does next, or a negative number
    int first_fold, folds;  // in the list: the split items again, in runs of a few queries, for attention_fold
};

SHARED struct alignas(16) Step {
    int num_items, num_rows, num_tokens, num_logits;
    int rows_at, tokens_at, logits_at, states_at;
    int num_forks, forks_at;
    int num_new_pages, new_pages_at;
    int images_at;  // 0 if images change nothing in the step
    int unused[3];
    ItemList item_lists[8];

    template <typename T>
    DEVICE T* at(int words) { return (T*)((int*)this + words); }
    DEVICE AttentionItem* items() { return (AttentionItem*)(this + 1); }
    DEVICE NewPages* new_pages() { return at<NewPages>(new_pages_at); }
    DEVICE Row* rows() { return at<Row>(rows_at); }
    DEVICE Token* tokens() { return at<Token>(tokens_at); }
    // For each row of logits, the step's token that it follows.
    DEVICE int* logit_tokens() { return at<int>(logits_at); }
    // For each token of a drafter, the row that has its state.
    DEVICE int* states() { return at<int>(states_at); }
    DEVICE ImageToken image_token(int token) { return images_at ? at<ImageToken>(images_at)[token] : ImageToken{-1}; }
    DEVICE ForkPage* forks() { return at<ForkPage>(forks_at); }
    DEVICE Node* nodes(const Row& tree) { return at<Node>(tree.nodes_at); }
};

// Where a token of the step belongs in one cache group.
SHARED struct alignas(16) Place {
    int position;
    int page;        // negative for padding
    int clear_tail;  // whether it must zero the values after it in its page
    int in_page;     // which a tree's node has by its index, not by its position
};
