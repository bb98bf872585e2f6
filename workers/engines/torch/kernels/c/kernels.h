/* What the files share. The Python beside this folder has the same structures, and checks every size and
 * index, so nothing here does. Arrays are dense, and every integer that Python passes has 64 bits. */
#pragma once

#include "vector.h"

/* Less work than this, in products of two numbers, is not worth waking a thread. */
enum { SHARED_WORK = 1 << 18 };

/* Weights [outputs, inputs], packed as [panels, inputs, PANEL], so that a tile reads them in order. */
typedef struct {
    char *panels;
    const float *bias; /* or null */
    i64 outputs, inputs, format;
} Matrix;

/* What becomes of a product `y`. */
typedef enum {
    ASSIGN, /* out = y * scale */
    ADD,    /* out += y * scale */
    GATE,   /* out = silu(out) * y * scale */
} Ending;

/* A layer's part of a page has keys [kv_heads, dim, page_tokens], then values [kv_heads, page_tokens, dim]. */
typedef struct {
    i64 layers, heads, kv_heads, dim, page_tokens, format;
} Shape;

/* A step's rows. Row `r` is at `positions[r]` of the sequence whose pages begin at `pages[tables[r]]`. */
typedef struct {
    i64 rows, threads;
    const i64 *positions, *tables, *pages;
    char *cache;
} Step;

/* Rows of one sequence that lie together, up to `longest`, are a run. Its end, if it begins at `row`; else `row`. */
INLINE i64 run_end(const i64 *tables, i64 rows, i64 row, i64 longest) {
    if (row % longest && tables[row - 1] == tables[row]) return row;
    i64 end = row + 1;
    while (end < rows && end % longest && tables[end] == tables[row]) end++;
    return end;
}

INLINE i64 sum(const i64 *numbers, i64 count) {
    i64 total = 0;
    for (i64 i = 0; i < count; i++) total += numbers[i];
    return total;
}

void matmul(float *out, const float *x, i64 rows, const Matrix *m, i64 ending, float scale, i64 threads);
void rms_norm(float *out, const float *x, i64 rows, i64 width, const float *gain, float eps, i64 threads);
void rotate(float *head, i64 dim, const float *cos, const float *sin, float scale);
void write_pages(const float *keys_and_values, const Shape *s, const Step *step, i64 layer, i64 row);
void paged_attention(float *out, const float *heads, const Shape *s, const Step *step, i64 layer);
