// Products of a few rows with a large matrix, which is stored in the order that it is read.
//
// Such a product waits for memory as long as it computes, so each thread fetches its next panel of
// columns while it works on this one.

#include "kernels.h"

#define VECTORS 3
#define PANEL (VECTORS * LANES)
#define BLOCK 64  // Rows that stay in the cache while the whole matrix goes by.

const count panel_width = PANEL;

// From weight [outputs, inputs], packed [panels, inputs, PANEL]. The last panel is padded.
void pack(float *packed, const float *weight, count outputs, count inputs, count threads) {
#pragma omp parallel for num_threads(threads)
    for (count first = 0; first < outputs; first += PANEL)
        for (count i = 0; i < inputs; i++)
            for (count o = first; o < first + PANEL; o++)
                packed[first * inputs + i * PANEL + o - first] =
                    o < outputs ? weight[o * inputs + i] : 0;
}

// sums [rows, PANEL] = x [rows, inputs] times a panel. Fetches 3 * stride bytes for each input.
INLINE void tile(int rows, vector sums[TILE][VECTORS], const float *x, const vector *panel,
                 count inputs, const char *ahead, count stride) {
    vector held[TILE][VECTORS] = {0};
    for (count i = 0; i < inputs; i++) {
#pragma GCC unroll 3
        for (int v = 0; v < VECTORS; v++, ahead += stride) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 8
        for (int r = 0; r < rows; r++)
#pragma GCC unroll 3
            for (int v = 0; v < VECTORS; v++)
                held[r][v] += x[r * inputs + i] * panel[i * VECTORS + v];
    }
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 3
        for (int v = 0; v < VECTORS; v++) sums[r][v] = held[r][v];
}

// Up to BLOCK rows times the panel that starts at column `first`.
static void block(float *out, const float *x, const Linear *linear, count first, count rows,
                  count mode) {
    const count inputs = linear->inputs, columns = least(PANEL, linear->outputs - first);
    const count tiles = (rows + TILE - 1) / TILE, stride = (sizeof(vector) + tiles - 1) / tiles;
    const vector *panel = (const vector *)(linear->packed + first * inputs);
    const char *ahead = (const char *)(panel + inputs * VECTORS);
    for (count row = 0; row < rows; row += TILE, ahead += inputs * VECTORS * stride) {
        vector sums[TILE][VECTORS];
        const count height = least(TILE, rows - row);
        switch (height) {  // The sums stay in registers only if their number is a constant.
#define CASE(n) case n: tile(n, sums, x + row * inputs, panel, inputs, ahead, stride); break
            CASE(1); CASE(2); CASE(3); CASE(4);
#if TILE == 8
            CASE(5); CASE(6); CASE(7); CASE(8);
#endif
        }
        for (count r = 0; r < height; r++) {
            float *to = out + (row + r) * linear->outputs + first;
            const float *bias = linear->bias ? linear->bias + first : 0;
            for (count c = 0; c < columns; c++)
                to[c] = ((float *)sums[r])[c] + (bias ? bias[c] : 0) + (mode == ADD ? to[c] : 0);
        }
    }
}

// Sets out [rows, outputs] to the layer's result for x [rows, inputs], or adds that to it.
void product(float *out, const float *x, const Linear *linear, count rows, count mode,
             count threads) {
#pragma omp parallel num_threads(threads)
    for (count row = 0; row < rows; row += BLOCK)
#pragma omp for schedule(static) nowait
        for (count first = 0; first < linear->outputs; first += PANEL)
            block(out + row * linear->outputs, x + row * linear->inputs, linear, first,
                  least(BLOCK, rows - row), mode);
}
