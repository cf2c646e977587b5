// Latent attention's shared memory, and how it is filled. A stage is a tile of entries with a note
// of what to do with it, so the other warps read no item.
#pragma once
#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "latent/latent_work.cuh"

constexpr int STAGES = 3;
constexpr int SUMMERS = 256;  // threads
constexpr u32 TILE_BYTES = TILE_PAGES * PAGE_BYTES;
// The two blocks of a pair each have 64 of an item's queries, and each copy half of a tile to both.
constexpr int BLOCKS = PAIRED ? 2 : 1;

struct alignas(16) Note {
    int queries;      // 0 after the block's last tile
    u32 first_query;  // in [tokens, HEADS]
    u32 first_head;
    int seen;           // how many keys from the tile's first on the first query sees
    int first_partial;  // negative unless other blocks have other segments
    bool in_first_segment, ends_segment, ends_item;
};

struct Memory {
    char tiles[STAGES][TILE_BYTES];
    char rotary_queries[BLOCK_QUERIES * 2 * ATOM_DIM];
    u32 last_queries[BLOCK_QUERIES / 8][2][32];  // the latents' last 16 dimensions, in matrices of 8 x 8
    Note notes[STAGES];
    float shrinks[STAGES][BLOCK_QUERIES];  // of the sums over the segment's earlier tiles
    u64 barriers[2 * STAGES];
    u64 weighed[STAGES];  // the barriers that pass a stage from its scores to its sums
};

static_assert(sizeof(Memory) <= STAGES * TILE_BYTES + 11 * 1024);
extern __shared__ __align__(1024) Memory memories[];

DEVICE Memory& memory() { return memories[0]; }
DEVICE Ring new_ring() { return {shared_address(memory().barriers), STAGES}; }
DEVICE u32 tile_of(const Ring& ring) { return shared_address(memory().tiles[ring.stage]); }
DEVICE u32 weighed(const Ring& ring) { return shared_address(memory().weighed + ring.stage); }

// What a block keeps in L2, since its shared memory is full.
struct Parked {
    float4 sums[PADDED_LATENT / 16][SUMMERS];   // over the earlier segments
    float2 folds[2][SUMMERS];                   // their peaks and totals
    float2 softmax[2 * STAGES][BLOCK_QUERIES];  // the peaks and totals of a segment
};

DEVICE Parked& parked(const Args& a) { return ((Parked*)a.parked)[blockIdx.x]; }
// These are read after their stage is given back, so each lap has its own.
DEVICE float2* softmax_of(const Args& a, const Ring& ring) { return parked(a).softmax[2 * ring.stage + ring.lap]; }

// Fills the stages, STAGES tiles ahead of the sums. There are no registers for warps of its own, so it is the work of
// one summing warp, or with TOP_K of them all. A tile that reaches past its item's keys repeats the last page or
// entry, whose values are finite.
struct Feeder {
    const AttentionItem* item;  // that has the next tile, if there is one
    int tile, end;
    u32 from[TOP_K ? 2 : 1];  // this thread's entries of that tile, or its page

    // Eight lanes share an entry, and a lane has a page.
    static DEVICE int entry() { return threadIdx.x % SUMMERS / 8; }
    static DEVICE int page() { return threadIdx.x * BLOCKS % TILE_PAGES + blockIdx.x % BLOCKS; }

    // The host knows only a bound on a row's start, so an item's last part may have no tiles.
    DEVICE void begin(const Args& a, u32 unit) {
        for (; unit < a.units(); unit = a.next_unit(unit)) {
            item = &a.item(unit);
            tile = item->part * SEGMENT_TILES;
            end = (keys_of(*item, item->queries - 1) + TILE_KEYS - 1) / TILE_KEYS;
            if (item->parts) end = min(end, tile + SEGMENT_TILES);
            if (tile < end) return look_up(a, *item);
        }
        item = nullptr;
        start_next_kernel();
    }

    DEVICE void look_up(const Args& a, const AttentionItem& item) {
        u32 last = keys_of(item, item.queries - 1) - 1;
        if constexpr (TOP_K) {
            const u32* chosen = a.chosen + (u64)(item.first_token + (u32)item.first_query / HEADS) * TOP_K;
            UNROLL for (int i = 0; i < 2; i++) from[i] = __ldcg(chosen + min(tile * TILE_KEYS + 32 * i + entry(), last));
        } else {
            from[0] = a.page_tables[(u64)item.slot * a.table_pages + min(tile * TILE_PAGES + page(), last / PAGE_TOKENS)];
            // What earlier steps wrote can stream in while this step's entries are still being made.
            if ((tile + 1) * TILE_KEYS > item.start) wait_for_inputs();
        }
    }

    DEVICE void copy(const Args& a, const Ring& ring, bool read_once) const {
        if constexpr (TOP_K) {
            u32 chunk = threadIdx.x % 8, to = tile_of(ring) + chunk_offset(entry(), chunk);
            UNROLL for (int i = 0; i < 2; i++) {
                const char* first = a.pool + from[i] / PAGE_TOKENS * a.page_stride + chunk_offset(from[i] % PAGE_TOKENS, chunk);
                UNROLL for (int atom = 0; atom < ENTRY_ATOMS; atom++) {
                    start_chunk_copy(to + i * TILE_BYTES / 2 + atom * ATOM_BYTES, first + atom * ATOM_BYTES);
                }
            }
        } else if (threadIdx.x % 32 < TILE_PAGES / BLOCKS) {
            const char* first = a.pool + from[0] * a.page_stride;
            u32 to = tile_of(ring) + page() * PAGE_BYTES;
            (PAIRED ? copy_bytes_to_pair : copy_bytes)(to, first, PAGE_BYTES, ring.full(), cache_policy(read_once));
        }
    }

    DEVICE Note note(const AttentionItem& item) const {
        u32 skipped = blockIdx.x % BLOCKS * BLOCK_QUERIES, first_query = item.first_query + skipped;
        return {
            item.queries / BLOCKS,
            item.first_token * HEADS + first_query,
            first_query % HEADS,
            keys_of(item, skipped) - tile * TILE_KEYS,
            item.parts ? (int)(item.first_partial + item.part * item.queries + skipped) : -1,
            tile < SEGMENT_TILES,
            tile + 1 == end || (tile + 1) % SEGMENT_TILES == 0,
            tile + 1 == end,
        };
    }

    static DEVICE void announce(const Ring& ring, const Note& note) {
        if (TOP_K) asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
        if (threadIdx.x == 128 + SUMMERS - 32) {
            memory().notes[ring.stage] = note;
            barrier_arrive_expecting(ring.full(), note.queries && !TOP_K ? TILE_BYTES : 0);
        }
        __syncwarp();
    }

    // Fills a stage once it is empty. Since it waits even after the last tile, a block outlives the arrivals from
    // the other of its pair.
    DEVICE void fill(const Args& a, const Ring& ring, u32 parity) {
        if (!item) return barrier_wait(ring.empty(), parity), announce(ring, {});
        AttentionItem now = *item;
        barrier_wait(ring.empty(), parity);
        copy(a, ring, now.first_query == 0 && now.queries == HEADS);
        announce(ring, note(now));
        if (++tile < end) look_up(a, now);
        else begin(a, a.next_unit(item - &a.item(0)));
    }

    DEVICE void start(const Args& a) {
        if (TOP_K) wait_for_inputs();
        begin(a, blockIdx.x / BLOCKS);
        ROLLED for (Ring ring = new_ring(); !ring.lap; ring.advance()) fill(a, ring, 1);
    }
};
