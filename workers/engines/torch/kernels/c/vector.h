/* Vectors of floats. Only the first part of this file knows the instruction set.
 *
 * Every sum in the kernels has one order, whatever the batch, the threads and the width of a vector, and
 * products are fused only where `fused` says so. So the bits of a row's result depend on that row alone.
 */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* A tile of ROWS x VECTORS sums stays in registers. `larger` and `smaller` keep a NaN that is in `b`. */
#if defined __AVX512F__
#include <immintrin.h>
enum { LANES = 16, VECTORS = 4 };
typedef float vec __attribute__((vector_size(64)));
INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float largest(vec x) { return _mm512_reduce_max_ps(x); }
INLINE vec load_float16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE uint16_t to_float16(float x) { return _cvtss_sh(x, 0); }
#elif defined __AVX2__
#include <immintrin.h>
enum { LANES = 8, VECTORS = 2 };
typedef float vec __attribute__((vector_size(32)));
INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE float largest(vec x) {
    x = larger(x, _mm256_permute2f128_ps(x, x, 1));
    x = larger(x, _mm256_permute_ps(x, 0x4E));
    return larger(x, _mm256_permute_ps(x, 0xB1))[0];
}
INLINE vec load_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE uint16_t to_float16(float x) { return _cvtss_sh(x, 0); }
#elif defined __aarch64__
#include <arm_neon.h>
enum { LANES = 4, VECTORS = 4 };
typedef float vec __attribute__((vector_size(16)));
INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE float largest(vec x) { return vmaxvq_f32(x); }
INLINE vec load_float16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE uint16_t to_float16(float x) { return vreinterpret_u16_f16(vcvt_f16_f32(splat(x)))[0]; }
#else
#error "the kernels need AVX2, AVX-512 or ARM's NEON"
#endif

enum {
    ROWS = 6,
    PANEL = VECTORS * LANES, /* the columns of a tile */
    LINE_FLOATS = 16,        /* in a line of the cache */
    STRANDS = 16,            /* a sum along a row is taken as this many interleaved sums, on every CPU */
};

typedef int64_t i64;
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* How numbers are stored. Only index-K may be in FLOAT8. */
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 } Format;

INLINE i64 size_of(Format format) { return format == FLOAT32 ? 4 : 2; }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts(i64 whole, i64 part) { return (whole + part - 1) / part; }

INLINE vec load(const void *p) {
    vec x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(float *p, vec x) { memcpy(p, &x, sizeof x); }

/* These two stay within the `left` floats that remain of a row. */
INLINE vec load_some(const float *p, i64 left) {
    if (left >= LANES) return load(p);
    float some[LANES] = {0};
    if (left > 0) memcpy(some, p, left * sizeof *p);
    return load(some);
}

INLINE void store_some(float *p, vec x, i64 left) {
    if (left >= LANES) {
        store(p, x);
    } else if (left > 0) {
        float some[LANES];
        store(some, x);
        memcpy(p, some, left * sizeof *p);
    }
}

INLINE vec load_as(Format format, const void *p) {
    if (format == FLOAT32) return load(p);
    if (format == FLOAT16) return load_float16(p);
    halves x;
    memcpy(&x, p, sizeof x);
    return (vec)(__builtin_convertvector(x, words) << 16);
}

INLINE void widen(float *to, Format format, const char *from, i64 count) {
    i64 i = 0, size = size_of(format);
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(format, from + i * size));
    if (i < count) {
        float rest[LANES] = {0};
        memcpy(rest, from + i * size, (count - i) * size);
        store_some(to + i, load_as(format, rest), count - i);
    }
}

/* Rounds to the nearest, and a tie to the even one. */
INLINE void narrow(char *to, Format format, float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    if (format == FLOAT32) {
        memcpy(to, &bits, 4);
        return;
    }
    uint16_t half = format == FLOAT16 ? to_float16(x) : x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    memcpy(to, &half, 2);
}

INLINE float sum_strands(const vec strands[STRANDS / LANES]) {
    float x[STRANDS];
    memcpy(x, strands, sizeof x);
    UNROLLED for (int half = STRANDS / 2; half; half /= 2)
        UNROLLED for (int i = 0; i < half; i++) x[i] += x[i + half];
    return x[0];
}

/* e^x = 2^n e^r, with r small enough for Taylor's series. Gives 0 below -87.7, and infinity above 88.4. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f + 127); /* leaves n, biased as an exponent, in a sum's last bits */
    x = smaller(splat(89), larger(splat(-88), x));
    vec biased = fused(x, splat(0x1.715476p0f), rounder), n = biased - rounder;
    vec r = fused(n, splat(0x1.05c61p-29f), fused(n, splat(-0x1.62e43p-1f), x)); /* ln 2, in two parts */
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
    return series * (vec)((words)biased << 23);
}

INLINE vec silu(vec x) { return x / (exponential(-x) + 1); }

/* The inner step of every product: sums[r] += a[r * stride] * b. */
INLINE void accumulate(int rows, vec sums[ROWS][VECTORS], const float *a, i64 stride, const vec b[VECTORS]) {
    UNROLLED for (int r = 0; r < rows; r++) {
        vec factor = splat(a[r * stride]);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fused(factor, b[v], sums[r][v]);
    }
}

#define EACH_SUM(rows) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++)

/* Calls `tile` with its number of rows as a constant, which lets the compiler keep the sums in registers. */
#define WITH_ROWS(rows, tile, ...)           \
    switch (rows) {                          \
        case 1: tile(1, __VA_ARGS__); break; \
        case 2: tile(2, __VA_ARGS__); break; \
        case 3: tile(3, __VA_ARGS__); break; \
        case 4: tile(4, __VA_ARGS__); break; \
        case 5: tile(5, __VA_ARGS__); break; \
        default: tile(ROWS, __VA_ARGS__);    \
    }
