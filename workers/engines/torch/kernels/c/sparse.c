/* DeepSeek's indexer, and attention to the entries that it picks. */
#include <stdlib.h>

#include "softmax.h"

enum { RUN = 32 }; /* so many rows share one pass over a sequence's index */

/* Vectors of `width` numbers, `bytes` apart. One in FLOAT8 ends in a float32 scale. */
typedef struct {
    const char *data;
    i64 width, bytes, format;
} Entries;

/* Each row's keys among `entries`: `slots` and `hidden` are [rows, count]. */
typedef struct {
    Entries entries;
    const i64 *slots;
    const char *hidden;
    i64 count;
} Selection;

/* Four bits of exponent and three of fraction, with NaN but no infinity. */
INLINE float from_float8(uint8_t byte) {
    int exponent = byte >> 3 & 15, fraction = byte & 7;
    float size = (byte & 127) == 127 ? NAN : (exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
    return byte & 128 ? -size : size;
}

/* Widens an entry into `value`, and into a column of a block's keys. */
static void copy_entry(float *key, float *value, const Entries *e, i64 slot) {
    const char *entry = e->data + slot * e->bytes;
    if (e->format == FLOAT8) {
        float scale;
        memcpy(&scale, entry + e->width, sizeof scale);
        for (i64 d = 0; d < e->width; d++) value[d] = from_float8(entry[d]) * scale;
    } else {
        widen(value, e->format, entry, e->width);
    }
    for (i64 d = 0; d < e->width; d++) key[d * BLOCK] = value[d];
}

/* The keys are also the values. `queries` and `out` are [rows, heads, dim], and `sinks` is [heads]. */
void sparse_attention(float *out, const float *queries, const float *sinks, i64 rows, i64 heads,
                      const Selection *selections, i64 count, i64 threads) {
    i64 dim = selections->entries.width, width = parts(dim, PANEL) * PANEL;
    i64 work = 2 * rows * heads * dim * selections[count - 1].count;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (work > SHARED_WORK)
    for (i64 r = 0; r < rows; r++) {
        vec mixed[heads * width / LANES], keys[dim * BLOCK / LANES], values[BLOCK * width / LANES];
        Softmax softmax[heads];
        Queries q = {heads, dim, width, queries + r * heads * dim, (float *)mixed, softmax};
        Block b;
        point_at(&b, (float *)keys, (float *)values, width);
        i64 visible = 0, taken = 0;
        for (const Selection *s = selections; s < selections + count; s++)
            for (i64 i = r * s->count; i < (r + 1) * s->count; i++) visible += !s->hidden[i];
        for (i64 h = 0; h < heads; h++) begin(&q, h, visible, sinks[h]);
        for (const Selection *s = selections; s < selections + count; s++)
            for (i64 i = r * s->count; i < (r + 1) * s->count; i++) {
                if (s->hidden[i]) continue;
                i64 t = taken++ % BLOCK;
                copy_entry((float *)keys + t, (float *)values + t * width, &s->entries, s->slots[i]);
                if (t == BLOCK - 1 || taken == visible) absorb(&q, &b, taken - 1 - t);
            }
        for (i64 h = 0; h < heads; h++) conclude(&q, h, out + (r * heads + h) * dim);
    }
}

/* A number that orders entries by score, NaN highest, and those that tie by position, the earliest highest. */
INLINE uint64_t rank(float score, i64 entry) {
    uint32_t bits;
    score += 0.0f; /* turns -0 into 0 */
    memcpy(&bits, &score, 4);
    bits = score != score ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
    return (uint64_t)bits << 32 | (uint32_t)~entry;
}

/* `heap` has the best ranks so far, with the lowest of them on top. */
static void replace_lowest(uint64_t *heap, i64 size, uint64_t new) {
    i64 at = 0;
    for (i64 child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= new) break;
        heap[at] = heap[child];
    }
    heap[at] = new;
}

static int ascending(const void *a, const void *b) { return (*(i64 *)a > *(i64 *)b) - (*(i64 *)a < *(i64 *)b); }

/* Row `r` has `counts[r]` entries. Its entry `i` is in the page `pages[tables[r] + i / page_entries]`. */
typedef struct {
    Entries entries;
    const i64 *counts, *tables, *pages;
    i64 page_entries, page_slots, rows, heads, top_k;
} Search;

static void search_run(i64 *out, const float *queries, const float *weights, const Search *s, i64 row, i64 end) {
    i64 dim = s->entries.width, top_k = s->top_k, length = 0;
    for (i64 r = row; r < end; r++) {
        for (i64 i = 0; i < top_k; i++) out[r * top_k + i] = s->counts[r] > top_k ? 0 : i;
        if (s->counts[r] > top_k) length = most(length, s->counts[r]);
    }
    vec keys[dim * BLOCK / LANES];
    float entry[dim];
    Block b;
    point_at(&b, (float *)keys, NULL, 0);
    for (i64 first = 0; first < length; first += BLOCK) {
        for (i64 i = first; i < least(first + BLOCK, length); i++) {
            i64 page = s->pages[s->tables[row] + i / s->page_entries];
            copy_entry((float *)keys + i - first, entry, &s->entries, page * s->page_slots + i % s->page_entries);
        }
        for (i64 r = row; r < end; r++) {
            i64 count = least(BLOCK, s->counts[r] - first);
            if (s->counts[r] <= top_k || count <= 0) continue;
            _Alignas(vec) float matches[ROWS][BLOCK], scores[BLOCK] = {0};
            for (i64 h = r * s->heads, stop = h + s->heads; h < stop; h += ROWS) {
                score(matches, queries + h * dim, least(ROWS, stop - h), dim, &b, count);
                for (i64 i = 0; i < least(ROWS, stop - h); i++)
                    for (i64 t = 0; t < count; t += LANES) {
                        vec match = larger(splat(0), load(&matches[i][t]));
                        store(scores + t, fused(splat(weights[h + i]), match, load(scores + t)));
                    }
            }
            uint64_t *heap = (uint64_t *)out + r * top_k;
            for (i64 t = 0; t < count; t++)
                if (rank(scores[t], first + t) > *heap) replace_lowest(heap, top_k, rank(scores[t], first + t));
        }
    }
    for (i64 r = row; r < end; r++) {
        if (s->counts[r] <= top_k) continue;
        for (i64 i = r * top_k; i < (r + 1) * top_k; i++) out[i] = (uint32_t)~out[i];
        qsort(out + r * top_k, top_k, sizeof *out, ascending);
    }
}

/* Each row's `top_k` entries by the sum over heads of weight * relu(query . key), ascending.
 * A row that has no more than that gets the numbers up to `top_k`. */
void search(i64 *out, const float *queries, const float *weights, const Search *s, i64 threads) {
    i64 work = sum(s->counts, s->rows) * s->heads * s->entries.width;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (work > SHARED_WORK)
    for (i64 row = 0; row < s->rows; row++) {
        i64 end = run_end(s->tables, s->rows, row, RUN);
        if (end > row) search_run(out, queries, weights, s, row, end);
    }
}
