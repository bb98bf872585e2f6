#include "softmax.h"

INLINE void fetch(const float *p, i64 bytes) { __builtin_prefetch((const void *)((uintptr_t)p + bytes), 0, 3); }

INLINE void score_tile(int rows, float scores[ROWS][BLOCK], const float *queries, i64 dim, const Block *b, i64 t) {
    vec sums[ROWS][VECTORS], keys[VECTORS];
    EACH_SUM(rows) sums[r][v] = splat(0);
    for (i64 d = 0; d < dim; d++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const float *key = b->keys[t / LANES + v] + d * b->key_step;
            keys[v] = load(key);
            if (v * LANES % LINE_FLOATS == 0) fetch(key, b->after_keys);
        }
        accumulate(rows, sums, queries + d, dim, keys);
    }
    EACH_SUM(rows) store(&scores[r][t + v * LANES], sums[r][v]);
}

void score(float scores[ROWS][BLOCK], const float *queries, i64 rows, i64 dim, const Block *b, i64 count) {
    for (i64 t = 0; t < count; t += PANEL) WITH_ROWS(rows, score_tile, scores, queries, dim, b, t)
}

/* Turns a query's scores into weights, and fades what it has mixed so far if they set a new peak. */
static void weigh(float scores[BLOCK], i64 count, Softmax *s, float *mixed, i64 width) {
    for (i64 t = count; t < BLOCK; t++) scores[t] = -INFINITY;
    vec tops = load(scores);
    UNROLLED for (int t = LANES; t < BLOCK; t += LANES) tops = larger(tops, load(scores + t));
    float top = largest(tops);
    if (top > s->peak) {
        vec fade = exponential(splat(s->peak - top));
        UNROLLED for (int v = 0; v < STRANDS / LANES; v++) s->total[v] *= fade;
        for (i64 d = 0; d < width; d += LANES) store(mixed + d, load(mixed + d) * fade);
        s->peak = top;
    }
    UNROLLED for (int t = 0; t < BLOCK; t += LANES) {
        vec weights = exponential(load(scores + t) - s->peak);
        s->total[t % STRANDS / LANES] += weights;
        store(scores + t, weights);
    }
}

INLINE void mix_tile(int rows, const Queries *q, float *mixed, const float *weights, const Block *b, i64 from, i64 to) {
    for (i64 d = 0; d < q->dim; d += PANEL) {
        vec sums[ROWS][VECTORS], values[VECTORS];
        i64 channels[VECTORS]; /* past a value's end, its last vector stands in */
        UNROLLED for (int v = 0; v < VECTORS; v++) channels[v] = least(d + v * LANES, (q->dim - 1) / LANES * LANES);
        EACH_SUM(rows) sums[r][v] = load(mixed + r * q->width + d + v * LANES);
        for (i64 t = from; t < to; t++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                values[v] = load(b->values[t] + channels[v]);
                if (v * LANES % LINE_FLOATS == 0) fetch(b->later[t] + channels[v], 0);
            }
            accumulate(rows, sums, weights + t, BLOCK, values);
        }
        EACH_SUM(rows) store(mixed + r * q->width + d + v * LANES, sums[r][v]);
    }
}

void absorb(const Queries *q, const Block *b, i64 first) {
    for (i64 i = 0; i < q->count; i += ROWS) {
        i64 rows = least(ROWS, q->count - i), seen[ROWS], by_all = BLOCK, by_any = 0;
        for (i64 r = 0; r < rows; r++) {
            seen[r] = most(0, least(BLOCK, q->softmax[i + r].visible - first));
            by_all = least(by_all, seen[r]);
            by_any = most(by_any, seen[r]);
        }
        if (!by_any) continue;
        _Alignas(vec) float weights[ROWS][BLOCK];
        float *mixed = q->mixed + i * q->width;
        score(weights, q->queries + i * q->dim, rows, q->dim, b, by_any);
        for (i64 r = 0; r < rows; r++)
            if (seen[r]) weigh(weights[r], seen[r], &q->softmax[i + r], mixed + r * q->width, q->width);
        WITH_ROWS(rows, mix_tile, q, mixed, (const float *)weights, b, 0, by_all)
        /* A weight of 0 would not hide a later value that is not finite. */
        for (i64 r = 0; r < rows; r++)
            if (seen[r] > by_all) mix_tile(1, q, mixed + r * q->width, weights[r], b, by_all, seen[r]);
    }
}
