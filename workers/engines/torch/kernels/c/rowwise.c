/* Operations on one row at a time. */
#include "kernels.h"

/* `gain` may be null, and `out` may be `x`. */
void rms_norm(float *out, const float *x, i64 rows, i64 width, const float *gain, float eps, i64 threads) {
#pragma omp parallel for num_threads(threads) if (2 * rows * width > SHARED_WORK)
    for (i64 r = 0; r < rows; r++) {
        const float *row = x + r * width;
        vec squares[STRANDS / LANES] = {0};
        for (i64 i = 0; i < width; i += STRANDS)
            UNROLLED for (int v = 0; v < STRANDS / LANES; v++) {
                vec part = load_some(row + least(i + v * LANES, width), width - i - v * LANES);
                squares[v] = fused(part, part, squares[v]);
            }
        float scale = 1 / sqrtf(sum_strands(squares) / width + eps);
        for (i64 i = 0; i < width; i += LANES) {
            vec normed = load_some(row + i, width - i) * scale;
            store_some(out + r * width + i, gain ? normed * load_some(gain + i, width - i) : normed, width - i);
        }
    }
}

/* RoPE in place, on a head whose first half is paired with its second. */
void rotate(float *head, i64 dim, const float *cos, const float *sin, float scale) {
    for (i64 i = 0, pairs = dim / 2; i < pairs; i += LANES) {
        i64 left = pairs - i;
        vec x = load_some(head + i, left), y = load_some(head + pairs + i, left);
        vec c = load_some(cos + i, left) * scale, s = load_some(sin + i, left) * scale;
        store_some(head + i, x * c - y * s, left);
        store_some(head + pairs + i, y * c + x * s, left);
    }
}
