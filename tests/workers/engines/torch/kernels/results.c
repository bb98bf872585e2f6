/* Writes the results of every kernel, on odd shapes, to stdout. For a CPU whose Python is not at hand. */
#include <stdio.h>

#include "attention.c"
#include "decoder.c"
#include "matmul.c"
#include "rowwise.c"
#include "softmax.c"
#include "sparse.c"

enum { TOKENS = 150, HIDDEN = 37, INNER = 75, HEADS = 6, KV_HEADS = 2, THREADS = 2 };

static uint32_t next(void) {
    static uint32_t state;
    return (state = state * 1664525 + 1013904223) >> 24;
}

static void *noise(i64 count, Format format) {
    char *numbers = malloc(count * size_of(format));
    for (i64 i = 0; i < count; i++) narrow(numbers + i * size_of(format), format, next() / 255.f - 0.5f);
    return numbers;
}

static i64 *series(i64 count, i64 first, i64 step) {
    i64 *numbers = malloc(count * sizeof *numbers);
    for (i64 i = 0; i < count; i++) numbers[i] = first + i * step;
    return numbers;
}

static Matrix matrix(i64 outputs, i64 inputs, Format format) {
    Matrix m = {calloc((outputs + PANEL) * inputs, 4), noise(outputs, FLOAT32), outputs, inputs, format};
    pack(&m, noise(outputs * inputs, format), THREADS);
    return m;
}

static void show_layer(i64 dim, i64 page_tokens, Format format) {
    i64 width = (HEADS + 2 * KV_HEADS) * dim, pages = parts(TOKENS, page_tokens);
    Layer layer;
    layer.attention_norm = layer.mlp_norm = noise(HIDDEN, FLOAT32);
    layer.head_norms = noise(width, FLOAT32);
    layer.qkv = matrix(width, HIDDEN, format);
    layer.out = matrix(HIDDEN, HEADS * dim, format);
    layer.gate = matrix(INNER, HIDDEN, format);
    layer.up = matrix(INNER, HIDDEN, format);
    layer.down = matrix(HIDDEN, INNER, format);
    Decoder d = {{1, HEADS, KV_HEADS, dim, page_tokens, format}, &layer, 1e-3f, 4, 0.7f};
    Step step = {TOKENS, THREADS, series(TOKENS, 0, 1), series(TOKENS, 0, 0), series(pages, pages - 1, -1),
                 calloc(pages * page_tokens * width, 4)};
    Activations a = {noise(TOKENS * HIDDEN, FLOAT32), calloc(TOKENS * width, 4), calloc(TOKENS * HIDDEN, 4),
                     calloc(TOKENS * width, 4), calloc(TOKENS * INNER, 4)};
    float *angles = noise(TOKENS * dim, FLOAT32);
    write_state(&d, &step, &a, angles, angles + TOKENS * dim / 2);
    mix(&d, &step, &a, 0);
    fwrite(a.x, sizeof *a.x, TOKENS * HIDDEN, stdout);
}

static void show_sparse(Format format) {
    enum { COUNT = 3, WIDTH = 43, TOP_K = 70 };
    Entries entries = {noise(TOKENS * WIDTH, format), WIDTH, WIDTH * size_of(format), format};
    float *queries = noise(COUNT * HEADS * WIDTH, FLOAT32), *weights = noise(COUNT * HEADS, FLOAT32);
    Search s = {entries, series(COUNT, TOKENS, -7), series(COUNT, 0, 0), series(TOKENS, 0, 1), 5, 5, COUNT, HEADS, TOP_K};
    i64 slots[COUNT * TOP_K];
    search(slots, queries, weights, &s, THREADS);
    float out[COUNT * HEADS * WIDTH];
    Selection chosen = {entries, slots, calloc(COUNT, TOP_K), TOP_K};
    sparse_attention(out, queries, weights, COUNT, HEADS, &chosen, 1, THREADS);
    fwrite(out, sizeof out, 1, stdout);
}

int main(void) {
    for (Format format = FLOAT32; format <= FLOAT16; format++) {
        show_layer(32, 16, format);
        show_layer(22, 5, format);
        show_sparse(format);
    }
}
