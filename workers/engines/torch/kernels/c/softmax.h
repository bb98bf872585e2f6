/* Attention to one block of keys after another, under a softmax that is kept up to date. */
#pragma once

#include "kernels.h"

enum { BLOCK = 64 };

/* Channel `d` of the keys from `v * LANES` on is at `keys[v] + d * key_step`. Values have whole vectors.
 * What lies past the block's last key may be anything, but must be there to read. */
typedef struct {
    const float *keys[BLOCK / LANES], *values[BLOCK];
    i64 key_step;
    /* While a key is read, what lies `after_keys` bytes after it is fetched; while value `t` is, `later[t]`. */
    i64 after_keys;
    const float *later[BLOCK];
} Block;

typedef struct {
    vec total[STRANDS / LANES];
    float peak;
    i64 visible; /* how many keys this query sees, counted from the first block's first */
} Softmax;

typedef struct {
    i64 count, dim, width; /* `width` is `dim`, rounded up to whole panels */
    const float *queries;  /* [count, dim] */
    float *mixed;          /* [count, width] */
    Softmax *softmax;      /* [count] */
} Queries;

/* A sink is a logit with no value; minus infinity is none. */
INLINE void begin(const Queries *q, i64 i, i64 visible, float sink) {
    q->softmax[i] = (Softmax){.total = {{1}}, .peak = sink, .visible = visible};
    memset(q->mixed + i * q->width, 0, q->width * sizeof(float));
}

INLINE void conclude(const Queries *q, i64 i, float *out) {
    float total = sum_strands(q->softmax[i].total);
    for (i64 d = 0; d < q->dim; d += LANES) store_some(out + d, load(q->mixed + i * q->width + d) / total, q->dim - d);
}

/* A block of copies: keys [dim, BLOCK] and values, if any, [BLOCK, width]. */
INLINE void point_at(Block *b, const float *keys, const float *values, i64 width) {
    *b = (Block){.key_step = BLOCK};
    for (i64 v = 0; v < BLOCK / LANES; v++) b->keys[v] = keys + v * LANES;
    for (i64 t = 0; values && t < BLOCK; t++) b->later[t] = b->values[t] = values + t * width;
}

/* The products of up to ROWS queries with the block's first `count` keys, at least. */
void score(float scores[ROWS][BLOCK], const float *queries, i64 rows, i64 dim, const Block *b, i64 count);

/* Takes in the block whose first key has the number `first`. */
void absorb(const Queries *q, const Block *b, i64 first);
