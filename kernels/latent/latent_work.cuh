// Latent attention's arguments, and the order of its sums.
//
// A query's bits depend on its own keys alone. They are counted from position 0, or with TOP_K along the
// token's list of chosen keys, and cut into tiles and segments. An online softmax goes through a segment
// tile by tile. Segments are summed apart and folded in order, by the block that made them all or by
// fold_latent.cu. A tile or segment that a query cannot see changes nothing.
#pragma once
#include "latent/entries.cuh"

struct Args {
    Step* step;
    const int* page_tables;
    Optional<const u32> chosen;  // with TOP_K, [tokens, TOP_K] of page * PAGE_TOKENS + token
    const bf16* queries;         // [tokens, HEADS, QUERY_DIM]
    const char* pool;            // this layer's part of page 0
    bf16* out;                   // laid out like the queries, whose latents it may replace
    float* partials;             // [partial, PARTIAL_FLOATS]
    void* parked;                // a Parked of latent_ring.cuh for each block
    u64 page_stride;             // in bytes
    int table_pages;
    float scale;  // of query-key products, times log2(e)
    int list;     // which of the step's lists of items to do

    DEVICE int units() const { return step->item_lists[list].units; }
    DEVICE int next_unit(int unit) const { return step->at<int>(step->item_lists[list].next_units_at)[unit]; }
    DEVICE const AttentionItem& item(int unit) const { return step->items()[step->item_lists[list].first + unit]; }
};

constexpr int TILE_KEYS = 64;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr int SEGMENT_TILES = SEGMENT_KEYS / TILE_KEYS;
constexpr int BLOCK_QUERIES = 64;

// A query's sums over one segment: its outputs, then its peak and its total.
constexpr int PARTIAL_FLOATS = PADDED_LATENT + 8;

// How many keys one of an item's queries has. With TOP_K, an item's queries are all of one token.
DEVICE int keys_of(const AttentionItem& item, int query) {
    int keys = item.start + (u32)(item.first_query + query) / HEADS + 1;
    return TOP_K ? min(keys, TOP_K) : keys;
}

// The peak before any key. It is finite so that differences of peaks are never NaN.
constexpr float NO_PEAK = -1e30f;

// Joins a query's sums over the segments so far with those over the next.
struct Fold {
    float peak = NO_PEAK, total = 0, keep, take;

    DEVICE void add(float2 next) {
        float top = fmaxf(peak, next.x);
        keep = exp2_fast(peak - top);
        take = exp2_fast(next.x - top);
        peak = top;
        total = join(total, next.y);
    }
    DEVICE float join(float so_far, float next) const { return fmaf(so_far, keep, next * take); }
    DEVICE float factor() const { return __fdividef(1, total); }
};
