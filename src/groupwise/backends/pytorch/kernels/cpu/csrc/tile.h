// The innermost loop of a product: a few rows times a packed panel, with the sums in registers.
//
// Both operands are in 32-bit words, each a float32, or a pair of bfloat16 or of int16.

#pragma once

#include "int16.h"
#include "kernels.h"

// The sums fill three quarters of the registers.
#define HEIGHT (REGISTERS == 32 ? 8 : 6)
#define VECTORS (REGISTERS == 32 ? 3 : 2)
#define PANEL (VECTORS * LANES)

// Up to HEIGHT rows, `stride` words apart.
typedef struct { const word *data; count stride, rows; } Strip;
// The next strip, to fetch meanwhile: the bytes between its rows, and between its words.
typedef struct { const char *data; count stride, step; } Ahead;
// In INT16, the units of the strip's rows and of the panel's columns.
typedef struct { const float *rows, *columns; } Units;

// Word i of a row of inputs, as a product in this format reads it. Only INT16 has a unit.
INLINE uint32_t word_at(int format, const float *x, count i, float per_unit) {
    return format == INT16     ? int16_pair(x[2 * i], x[2 * i + 1], per_unit)
           : format == PAIRED  ? paired(x[2 * i], x[2 * i + 1])
           : format == ROUNDED ? rounded_bits(x[i])
                               : ((word *)x)[i];
}

INLINE void tile_step(int format, int vectors, vector sums[HEIGHT][VECTORS],
                      const word *rows[HEIGHT], const word panel[][PANEL], count k) {
    vector b[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) b[v] = ((vector *)panel[k])[v];
    UNROLLED for (int r = 0; r < HEIGHT; r++) {
        vector a = (vector)((words){0} + rows[r][k]);
        PIN(a);
        UNROLLED for (int v = 0; v < vectors; v++)
            if (format == INT16) multiply_add_int16(&sums[r][v], a, b[v]);
            else multiply_add(format == PAIRED, &sums[r][v], a, b[v]);
    }
}

INLINE void fixed_tile(int format, int vectors, float *to, count stride, const Strip *strip,
                       const word panel[][PANEL], const Units *units, count depth,
                       const Ahead *ahead, count mode) {
    const word *rows[HEIGHT];
    vector sums[HEIGHT][VECTORS];
    UNROLLED for (int r = 0; r < HEIGHT; r++) {
        rows[r] = strip->data + least(r, strip->rows - 1) * strip->stride;
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};
        for (int at = 0; at < vectors * LANES; at += 16)
            __builtin_prefetch(to + r * stride + at, 1);
    }
    count k = 0;
    for (; k + 16 <= depth; k += 16) {
        const char *next = ahead->data + k * ahead->step;
        UNROLLED for (int r = 0; r < HEIGHT; r++, next += ahead->stride)
            __builtin_prefetch(next, 0, 2);
        UNROLLED for (int i = 0; i < 16; i++) tile_step(format, vectors, sums, rows, panel, k + i);
    }
    for (; k < depth; k++) tile_step(format, vectors, sums, rows, panel, k);
    UNROLLED for (int r = 0; r < HEIGHT; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            vector *target = (vector *)(to + r * stride) + v;
            if (format == INT16)
                sums[r][v] = __builtin_convertvector((integers)sums[r][v], vector) *
                             ((vector *)units->columns)[v] * units->rows[least(r, strip->rows - 1)];
            if (mode == ADD) sums[r][v] += *target;
            *target = sums[r][v];
        }
}

// Sets `to` [HEIGHT, vectors * LANES] to the strip times a panel, or adds that to it. Where the
// strip is short, the spare rows repeat its last. `format` is FLOAT32, PAIRED or INT16.
static __attribute__((noinline)) void tile(int format, count vectors, float *to, count stride,
                                           const Strip *strip, const word panel[][PANEL],
                                           const Units *units, count depth, const Ahead *ahead,
                                           count mode) {
    // The sums stay in registers only if their number is a constant.
#define SHAPE(f, v)                  \
    if (format == f && vectors == v) \
        fixed_tile(f, v, to, stride, strip, panel, units, depth, ahead, mode);
#define SHAPES(v) SHAPE(FLOAT32, v) SHAPE(PAIRED, v) SHAPE(INT16, v)
    SHAPES(1) SHAPES(2)
#if VECTORS == 3
    SHAPES(3)
#endif
}
