// The arguments of the indexer's two kernels, which take a run of the step's tokens at a time.
#pragma once
#include "step/step.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    const bf16* queries;   // [tokens, INDEX_HEADS, INDEX_DIM]
    const float* weights;  // [tokens, weights_stride]
    const char* pool;      // the indexer's part of page 0
    float* scores;         // [the run's tokens, table_pages * PAGE_TOKENS]
    u32* chosen;           // [tokens, TOP_K] of page * PAGE_TOKENS + token, in the order of their positions
    u64 page_stride;
    int table_pages, weights_stride;
    int first_token, tokens;  // of the run
    int shares;               // how many warps score one token's keys
};

// One token of the run. Padding has no keys.
struct Chooser {
    int token, keys = 0;
    const int* table;
    float* scores;

    DEVICE Chooser(const Args& a, int in_run) : token(a.first_token + in_run) {
        if (token >= a.step->num_tokens) return;
        const Row& row = a.step->rows()[a.step->tokens()[token].row];
        keys = row.position_of(token) + 1;
        table = a.page_tables + (u64)row.slot * a.table_pages;
        scores = a.scores + (u64)in_run * a.table_pages * PAGE_TOKENS;
    }
};
