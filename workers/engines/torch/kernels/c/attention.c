/* Causal, grouped-query attention over pages. A single token and a chunk of a prompt take the same path. */
#include "softmax.h"

enum { QUERIES = 96 }; /* so many share one pass over a sequence's pages */

static i64 slab_bytes(const Shape *s) { return s->dim * s->page_tokens * size_of(s->format); }

/* One head's keys in a page. Its values are those of `head + kv_heads`. */
static char *slab(const Shape *s, const Step *step, i64 layer, i64 page, i64 head) {
    return step->cache + ((page * s->layers + layer) * 2 * s->kv_heads + head) * slab_bytes(s);
}

void write_pages(const float *keys_and_values, const Shape *s, const Step *step, i64 layer, i64 row) {
    i64 position = step->positions[row], slot = position % s->page_tokens, size = size_of(s->format);
    i64 page = step->pages[step->tables[row] + position / s->page_tokens], dim = s->dim;
    Format format = s->format;
    for (i64 head = 0; head < 2 * s->kv_heads; head++) {
        int is_key = head < s->kv_heads;
        char *to = slab(s, step, layer, page, head) + slot * (is_key ? 1 : dim) * size;
        i64 stride = (is_key ? s->page_tokens : 1) * size;
        for (i64 d = 0; d < dim; d++) narrow(to + d * stride, format, keys_and_values[head * dim + d]);
    }
}

/* The next block's keys are fetched from four places in turn, which memory serves faster than one at a time. */
static i64 interleaved(i64 t) { return t % (BLOCK / 4) * 4 + t / (BLOCK / 4); }

/* The rows from `row` to `end` are of one sequence. Attends with those of their heads that share `kv_head`. */
static void attend(float *out, const float *heads, const Shape *s, const Step *step, i64 layer, i64 row, i64 end,
                   i64 kv_head) {
    i64 dim = s->dim, tokens = s->page_tokens, size = size_of(s->format), group = s->heads / s->kv_heads;
    i64 count = (end - row) * group, width = parts(dim, PANEL) * PANEL, length = 0;
    float queries[count * dim];
    vec mixed[count * width / LANES];
    Softmax softmax[count];
    Queries q = {count, dim, width, queries, (float *)mixed, softmax};
    for (i64 i = 0; i < count; i++) {
        i64 r = row + i / group, head = kv_head * group + i % group;
        memcpy(queries + i * dim, heads + (r * (s->heads + 2 * s->kv_heads) + head) * dim, dim * sizeof(float));
        begin(&q, i, step->positions[r] + 1, -INFINITY);
        length = most(length, step->positions[r] + 1);
    }

    /* Pages of 16 bits, or that hold no whole vectors, are widened into a copy, one block at a time. */
    int in_place = s->format == FLOAT32 && tokens % LANES == 0 && dim % LANES == 0;
    vec key_copy[dim * BLOCK / LANES], value_copy[BLOCK * width / LANES];
    Block b;
    point_at(&b, (float *)key_copy, (float *)value_copy, width);
    const i64 *pages = step->pages + step->tables[row];
    i64 to_values = s->kv_heads * slab_bytes(s), last_page = (length - 1) / tokens;
    for (i64 first = 0; first < length; first += BLOCK) {
        for (i64 t = 0, run, stop = least(BLOCK, length - first); t < stop; t += run) {
            i64 index = (first + t) / tokens, slot = (first + t) % tokens;
            const char *keys = slab(s, step, layer, pages[index], kv_head), *values = keys + to_values;
            run = least(tokens - slot, stop - t);
            if (in_place) {
                i64 later = pages[least(index + parts(BLOCK, tokens), last_page)];
                const float *later_keys = (const float *)slab(s, step, layer, later, kv_head);
                b.key_step = tokens;
                b.after_keys = to_values;
                /* Vectors past the end repeat an earlier one. */
                for (i64 i = 0; t + i < BLOCK; i += LANES)
                    b.keys[(t + i) / LANES] = (const float *)keys + slot + (i < run ? i : 0);
                for (i64 i = 0; i < run; i++) {
                    b.values[t + i] = (const float *)values + (slot + i) * dim;
                    b.later[interleaved(t + i)] = later_keys + (slot + i) * dim;
                }
            } else {
                for (i64 d = 0; d < dim; d++)
                    widen((float *)key_copy + d * BLOCK + t, s->format, keys + (d * tokens + slot) * size, run);
                for (i64 i = 0; i < run; i++)
                    widen((float *)value_copy + (t + i) * width, s->format, values + (slot + i) * dim * size, dim);
            }
        }
        absorb(&q, &b, first);
    }
    for (i64 i = 0; i < count; i++)
        conclude(&q, i, out + ((row + i / group) * s->heads + kv_head * group + i % group) * dim);
}

/* `heads` is [rows, heads + 2 * kv_heads, dim], scaled queries first, and `out` [rows, heads, dim]. */
void paged_attention(float *out, const float *heads, const Shape *s, const Step *step, i64 layer) {
    i64 longest = most(1, QUERIES / (s->heads / s->kv_heads));
    i64 work = 2 * sum(step->positions, step->rows) * s->heads * s->dim;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(step->threads) if (work > SHARED_WORK)
    for (i64 row = 0; row < step->rows; row++)
        for (i64 kv_head = 0; kv_head < s->kv_heads; kv_head++) {
            i64 end = run_end(step->tables, step->rows, row, longest);
            if (end > row) attend(out, heads, s, step, layer, row, end, kv_head);
        }
}
