// Attention's arguments and sizes, and which queries and keys a block takes.
#pragma once
#include "attention/kv.cuh"

struct Args {
    Step* step;
    const int* page_tables;  // of this layer's cache group
    const bf16* queries;     // [tokens, HEADS, PADDED_DIM]
    const char* pool;        // this layer's part of page 0
    bf16* out;               // [tokens, HEADS, HEAD_DIM]
    float* partials;         // [partial, KV_HEADS, PARTIAL_FLOATS]
    u32* arrivals;           // [partial, KV_HEADS], zero between launches
    Optional<float> parked;  // for wide heads, [block, team, BAND_DIM / 2, thread]
    // [HEADS], times log2(e); read only with SINKS
    Optional<const float> sinks;
    u64 page_stride;         // in bytes
    int table_pages;
    int first_fork_page;
    int window;       // positions that a query sees, itself included
    float scale;      // of query-key products, times log2(e)
    float out_scale;  // of outputs; read only with FP8_KV
    int list;         // which of the step's lists of items to do
    bool folds_apart;  // whether attention_fold.cu follows

    DEVICE int units() const { return step->item_lists[list].units; }
    DEVICE int first_unit(int block) const {
        int at = step->item_lists[list].first_units_at;
        return at ? step->at<int>(at)[block] : block;
    }
    DEVICE int next_unit(int unit) const { return step->at<int>(step->item_lists[list].next_units_at)[unit]; }
    DEVICE const AttentionItem& item(int index) const { return step->items()[step->item_lists[list].first + index]; }
    DEVICE const char* block(int page, int head, bool values) const {
        return pool + (u32)page * page_stride + block_in_page(head, values);
    }
};

constexpr int TILE_KEYS = 128;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr int SEGMENT_TILES = SEGMENT_KEYS / TILE_KEYS;

// Shared memory holds a tile's keys or values in slices, each laid out like blocks of SLICE_DIM.
constexpr int SLICE_DIM = PADDED_DIM < 128 ? PADDED_DIM : 128;
constexpr int SLICES = PADDED_DIM / SLICE_DIM;
constexpr u32 SLICE_GROUP_BYTES = TOKEN_GROUP_BYTES / SLICES;
constexpr u32 SLICE_PAGE_BYTES = BLOCK_BYTES / SLICES;
constexpr u32 SLICE_BYTES = TILE_PAGES * SLICE_PAGE_BYTES;
constexpr bool WIDE = SLICES > 1;

// A warp has registers for 256 dimensions of output. With 512, two warps share each query, and each
// has a band: the first or the second atom of every slice.
constexpr int ATOM_DIM = 64;
constexpr int BAND_DIM = PADDED_DIM < 256 ? PADDED_DIM : 256;
constexpr int BANDS = PADDED_DIM / BAND_DIM;
constexpr int SLICE_ATOMS = SLICE_DIM / ATOM_DIM / BANDS;  // of one band

// The queries in one half of a warp's accumulators.
constexpr int DECODE_QUERIES = 8;

DEVICE int band() { return threadIdx.x / 128 % BANDS; }

// Where in the head a dimension of this warp's band lies.
DEVICE int head_dimension(int in_band) {
    return (in_band / ATOM_DIM * BANDS + band()) * ATOM_DIM + in_band % ATOM_DIM;
}

// Where one query and its sums lie.
struct Query {
    u32 index;  // in [tokens, HEADS]
    u32 first_partial;
    int parts;

    DEVICE Query(const AttentionItem& item, int head, int query) : parts(item.parts) {
        u32 q = item.first_query + query;
        index = (item.first_token + q / GROUP) * HEADS + head * GROUP + q % GROUP;
        first_partial = (item.first_partial + query * parts) * KV_HEADS + head;
    }

    DEVICE Query of_lane(int lane) const {
        Query other = *this;
        other.index = __shfl_sync(ALL_LANES, index, lane);
        other.first_partial = __shfl_sync(ALL_LANES, first_partial, lane);
        other.parts = __shfl_sync(ALL_LANES, parts, lane);
        return other;
    }

    DEVICE const bf16* input(const Args& a) const { return a.queries + (u64)index * PADDED_DIM; }
    DEVICE bf16* output(const Args& a) const { return a.out + (u64)index * HEAD_DIM; }
    DEVICE u64 partial(int part) const { return first_partial + part * KV_HEADS; }
};

// One item for one KV head.
struct Work {
    AttentionItem item;
    int head, next_unit, first_tile, end_tile;
    int first_page, last_page;  // that any query of the item sees, in any part
    int image_end;              // unless it is 0, every query sees the keys up to here

    // A bundle's queries get positions that are not theirs, but that lie past its tiles as theirs do.
    DEVICE int position(int query) const { return item.start + (item.first_query + query) / GROUP; }

    DEVICE bool is_bundled() const { return item.sharer >= 0; }

    // The last key that a query at `position` sees.
    DEVICE int last_seen(int position) const { return TWO_WAY ? max(position, image_end - 1) : position; }

    // Whether Hopper leaves it to attention_decode.cuh.
    DEVICE bool is_decode() const { return item.queries <= DECODE_QUERIES && !is_bundled() && !(TWO_WAY && image_end); }

    DEVICE const AttentionItem& sharer_of(const Args& a, u32 query) const { return a.item(item.sharer + query / GROUP); }

    // The last query stands in for those that do not exist.
    DEVICE Query query(const Args& a, int query) const {
        query = min(query, item.queries - 1);
        if (!is_bundled()) return {item, head, query};
        const AttentionItem& sharer = sharer_of(a, query);
        return {sharer, head, query - sharer.seat};
    }

    // Queries that do not exist have a head too, and so a sink.
    DEVICE float sink(const Args& a, int query) const {
        return SINKS ? a.sinks[head * GROUP + (item.first_query + query) % GROUP] : 0;
    }

    DEVICE int segment_end(int tile) const { return min((tile / SEGMENT_TILES + 1) * SEGMENT_TILES, end_tile); }

    // The first part is the one that holds the first key that the item sees.
    DEVICE int parts_start() const { return first_page / TILE_PAGES & -item.part_tiles; }

    // Pages before the window may have been freed, and those after the sequence do not exist. A tile
    // that reaches either repeats the nearest live page, whose values are finite.
    DEVICE int nearest_live(int index) const { return min(max(index, first_page), last_page); }

    DEVICE int page(const Args& a, int index) const {
        index = nearest_live(index);
        int forked = index - item.start / PAGE_TOKENS;
        if (item.fork >= 0 && forked >= 0) return a.first_fork_page + item.fork + forked;
        return a.page_tables[(u64)item.slot * a.table_pages + index];
    }

    // Becomes the block's next unit, if it has one.
    DEVICE bool take(const Args& a, int round) {
        u32 unit = round ? next_unit : a.first_unit(blockIdx.x);
        if (unit >= a.units()) return false;
        head = unit % KV_HEADS;
        next_unit = a.next_unit(unit);
        load(a, unit / KV_HEADS);
        return true;
    }

    // Becomes the next sharer of its bundle, if that has tiles.
    DEVICE bool take_sharer(const Args& a) {
        if (!item.tiles_after) return false;
        load(a, item.sharer);
        return true;
    }

    DEVICE void load(const Args& a, int index) {
        item = a.item(index);
        // An item lies within one image or outside all, and only the latter are bundled.
        if (TWO_WAY) image_end = is_bundled() ? 0 : a.step->image_token(item.first_token + item.first_query / GROUP).image_end;
        first_page = max(position(0) - (a.window - 1), 0) / PAGE_TOKENS;
        last_page = last_seen(position(item.queries - 1)) / PAGE_TOKENS;
        first_tile = first_page / TILE_PAGES;
        end_tile = last_page / TILE_PAGES + 1;
        if (!item.parts) return;
        // The host knows only a bound on the row's start, so the last part may have no tiles. In a bundle,
        // every tile that the host has counted is read.
        int first = parts_start() + item.first_tile, end = first + item.tiles;
        first_tile = max(first_tile, first);
        end_tile = is_bundled() ? end : min(end_tile, end);
        if (is_bundled()) last_page = min(last_page, end * TILE_PAGES - 1);
    }
};
