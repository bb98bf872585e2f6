/* Float32 products with weights that may be kept in 16 bits, which are widened in registers. */
#include "kernels.h"

i64 panel_width(void) { return PANEL; }

/* Where a weight lies. Two vectors of bfloat16 share their words, so one operation widens each. */
static char *place(const Matrix *m, i64 output) {
    i64 column = output % PANEL;
    if (m->format == BFLOAT16) column += column % LANES - column / LANES % 2 * (LANES - 1);
    return m->panels + (output / PANEL * m->inputs * PANEL + column) * size_of(m->format);
}

INLINE void load_weights(vec weights[VECTORS], Format format, const char *p) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        if (format == BFLOAT16) {
            words pair = (words)load(p + v / 2 * sizeof(vec));
            weights[v] = (vec)(v % 2 ? pair & 0xFFFF0000 : pair << 16);
        } else {
            weights[v] = load_as(format, p + v * LANES * size_of(format));
        }
    }
}

INLINE void copy_strided(char *to, i64 to_step, const char *from, i64 from_step, i64 count, i64 size) {
    if (size == 2)
        for (i64 i = 0; i < count; i++) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
    else
        for (i64 i = 0; i < count; i++) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
}

/* Fills zeroed panels from weights [outputs, inputs] of the same format. */
void pack(const Matrix *m, const char *weights, i64 threads) {
    enum { STRIP = 64 }; /* of inputs: so much of a panel stays in the nearest cache */
    i64 size = size_of(m->format);
#pragma omp parallel for num_threads(threads)
    for (i64 first = 0; first < m->outputs; first += PANEL)
        for (i64 k = 0; k < m->inputs; k += STRIP)
            for (i64 n = first; n < least(first + PANEL, m->outputs); n++)
                copy_strided(place(m, n) + k * PANEL * size, PANEL, weights + (n * m->inputs + k) * size, 1,
                             least(STRIP, m->inputs - k), size);
}

/* Some outputs' weights, as they were given. */
void unpack(char *out, const Matrix *m, const i64 *outputs, i64 count) {
    i64 size = size_of(m->format);
    for (i64 i = 0; i < count; i++)
        copy_strided(out + i * m->inputs * size, 1, place(m, outputs[i]), PANEL, m->inputs, size);
}

/* While it works, a tile fetches `pace` bytes for each input from `ahead` on. */
INLINE void tile(int rows, Format format, vec out[ROWS][VECTORS], const float *x, i64 inputs, const char *panel,
                 uintptr_t ahead, i64 pace) {
    vec sums[ROWS][VECTORS], weights[VECTORS];
    EACH_SUM(rows) sums[r][v] = splat(0);
    for (i64 k = 0; k < inputs; k++, panel += PANEL * size_of(format)) {
        __builtin_prefetch((const void *)(ahead + k * pace), 0, 2);
        if (PANEL * size_of(format) > LINE_FLOATS * 4) /* a panel's only tile has more than a line to fetch */
            __builtin_prefetch((const void *)(ahead + k * pace + pace / 2), 0, 2);
        load_weights(weights, format, panel);
        accumulate(rows, sums, x + k, inputs, weights);
    }
    EACH_SUM(rows) out[r][v] = sums[r][v];
}

static __attribute__((noinline)) void any_tile(i64 rows, vec out[ROWS][VECTORS], const float *x, const Matrix *m,
                                               const char *panel, uintptr_t ahead, i64 pace) {
    if (m->format == BFLOAT16) {
        WITH_ROWS(rows, tile, BFLOAT16, out, x, m->inputs, panel, ahead, pace)
    } else if (m->format == FLOAT16) {
        WITH_ROWS(rows, tile, FLOAT16, out, x, m->inputs, panel, ahead, pace)
    } else {
        WITH_ROWS(rows, tile, FLOAT32, out, x, m->inputs, panel, ahead, pace)
    }
}

void matmul(float *out, const float *x, i64 rows, const Matrix *m, i64 ending, float scale, i64 threads) {
    i64 tiles = parts(rows, ROWS), panels = parts(m->outputs, PANEL), line = PANEL * size_of(m->format);
#pragma omp parallel for collapse(2) num_threads(threads) if (rows * m->outputs * m->inputs > SHARED_WORK)
    for (i64 p = 0; p < panels; p++)
        for (i64 t = 0; t < tiles; t++) {
            i64 first = rows * t / tiles, count = rows * (t + 1) / tiles - first, pace = parts(line, tiles);
            const char *panel = m->panels + p * m->inputs * line;
            vec sums[ROWS][VECTORS];
            /* A panel's tiles share the fetching of the next, so that memory works while they compute. */
            uintptr_t ahead = (uintptr_t)panel + m->inputs * (line + t * pace);
            /* The results' places arrive while the tile computes. */
            for (i64 r = 0; r < count; r++)
                for (i64 n = p * PANEL; n < least((p + 1) * PANEL, m->outputs); n += LINE_FLOATS)
                    __builtin_prefetch(out + (first + r) * m->outputs + n);
            any_tile(count, sums, x + first * m->inputs, m, panel, ahead, pace);
            for (i64 r = 0; r < count; r++)
                for (i64 v = 0, n = p * PANEL; v < VECTORS && n < m->outputs; v++, n += LANES) {
                    float *to = out + (first + r) * m->outputs + n;
                    i64 left = m->outputs - n;
                    vec y = (m->bias ? sums[r][v] + load_some(m->bias + n, left) : sums[r][v]) * scale;
                    if (ending == ADD) y += load_some(to, left);
                    if (ending == GATE) y *= silu(load_some(to, left));
                    store_some(to, y, left);
                }
        }
}
