// What the kernels' files share with each other and with Python, which fills these structures as
// rows of 64-bit integers.

#pragma once

#include "vector.h"

// How a product reads its weights and its float32 inputs. Results are always float32.
enum {
    FLOAT32,  // float32 weights.
    WIDENED,  // bfloat16 weights, widened to float32, which is exact.
    ROUNDED,  // The same, with the inputs rounded to bfloat16.
    PAIRED,   // As ROUNDED, by the CPU's own instruction for pairs of bfloat16.
    INT16,    // bfloat16 weights. They and the inputs are rounded to integers, as int16.h says.
};

// stretch * (weight x + up down x) + bias. All but the weight may be null.
typedef struct {
    const void *weight;           // [outputs, inputs]
    const float *down, *up;       // [rank, inputs] and [outputs, rank]. LANES divides the rank.
    const float *stretch, *bias;  // [outputs]
    count inputs, outputs, rank, format;
} Linear;

// Consecutive slots of the KV cache.
typedef struct { count first, length; } Span;

// One step of decoding. Duplicate rows have written the same so far: the model computes one
// `leader` for them, and each keeps its own copy of the new key and value.
typedef struct {
    float *keys, *values;     // [layers, kv heads, slots, dim]
    const Span *spans;        // Every row's slots in order, one row after the other.
    const count *span_ends;   // [rows], as indices into spans.
    const count *positions;   // [rows]: how many tokens stand before the new one.
    const count *writes;      // [rows]: the new token's slot.
    const count *leaders;     // [distinct]
    const count *leader_of;   // [rows], as indices into leaders.
    count slots, rows, distinct;
} Step;

enum { SET, ADD };

INLINE int is_in_pairs(int format) { return format == PAIRED || format == INT16; }

void linear(float *out, float *scratch, const float *x, const Linear *layer, count rows, count mode,
            count threads);
void rms_norm(float *out, const float *x, const float *weight, count rows, count width,
              float epsilon, count threads);
void rotate(float *out, const float *x, const float *cos, const float *sin, count rows, count width,
            count dim, float sign, count threads);
void swiglu(float *out, const float *gate, const float *up, count rows, count width, count threads);
void decode(float *out, const float *query, const float *key, const float *value, const Step *step,
            const float *sinks, count layer, count heads, count kv_heads, count dim, count window,
            float scale, float cap, count threads);
