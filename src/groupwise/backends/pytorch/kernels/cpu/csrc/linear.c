// A linear layer with its LoRA update, for the few rows of a decoding step.
//
// The weights are read in the order that they are stored, so nothing is packed or merged. Such a
// product waits for memory as long as it computes, so each thread fetches ahead as it works.
//
// With few rows, each output is a dot product along the lanes. With enough rows to fill the lanes,
// the inputs are transposed and each weight meets them all at once, which takes fewer instructions.
// Only then does it pay to round the weights to integers, so INT16 with few rows is WIDENED.

#include "tile.h"

// A tile of sums. It is laid out as 4 by 4 even where the registers hold only 4 by 3.
#define ROWS 4
#define COLUMNS (REGISTERS == 32 ? 4 : 3)
#define SPAN (LANES == 16 ? 48 : 24)  // Outputs at once, in whole tiles and whole vectors.
#define DEPTH 576                     // Weights of a row that are widened at once.

const count lanes = LANES, panel_rows = PANEL;

// Rows of inputs, `stride` words apart.
typedef struct { const float *data; count stride; } Inputs;
// What to fetch next, and how far to move on for each cache line that a tile reads.
typedef struct { const char *at; count stride; } Fetch;

// Weights that one vector holds.
INLINE count per_vector(int format) { return format == FLOAT32 ? LANES : 2 * LANES; }

// Arranges a row of inputs to meet bfloat16 weights: as pairs, or as each vector's firsts and then
// its seconds. What is left after the last whole vector is not copied.
static void arrange(float *to, const float *x, count inputs, count format) {
    for (count i = 0; i + 2 * LANES <= inputs; i += 2 * LANES) {
        const float *from = x + i;
        if (format == PAIRED)
#pragma omp simd
            for (int l = 0; l < LANES; l++)
                ((word *)to)[i / 2 + l] = paired(from[2 * l], from[2 * l + 1]);
        else
#pragma omp simd
            for (int l = 0; l < LANES; l++) {
                to[i + l] = format == ROUNDED ? rounded(from[2 * l]) : from[2 * l];
                to[i + LANES + l] = format == ROUNDED ? rounded(from[2 * l + 1]) : from[2 * l + 1];
            }
    }
}

// Adds the products over whole vectors of `length` weights. Spare columns repeat the last.
INLINE void accumulate(int format, int rows, vector sums[16], Inputs x, const void *weights,
                       count length, count columns, Fetch *ahead) {
    const int halves = format == WIDENED ? 2 : 1;
    const words upper_halves = (words){0} + 0xffff0000, *masks = &upper_halves;
    __asm__("" : "+r"(masks) : "m"(upper_halves));  // Hides that the mask is a constant.
    const vector *row[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
        row[c] = (vector *)((char *)weights +
                            least(c, columns - 1) * length * (format == FLOAT32 ? 4 : 2));
    for (count i = 0; i < length / per_vector(format); i++) {
        if (ahead)
            UNROLLED for (int line = 0; line < ceil_div(COLUMNS * sizeof(vector), 64); line++)
                __builtin_prefetch(ahead->at += ahead->stride, 0, 2);
        UNROLLED for (int half = 0; half < halves; half++) {
            // 16 registers have no room to keep a mask, nor the pairs from one half to the next.
            if (REGISTERS == 16) __asm__ volatile("" ::: "memory");
            const words mask = halves == 2 && half ? *masks : (words){0};
            vector w[COLUMNS];
            UNROLLED for (int c = 0; c < COLUMNS; c++) {
                w[c] = row[c][i];
                if (halves == 2) w[c] = half ? (vector)((words)w[c] & mask) : firsts(w[c]);
                PIN(w[c]);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                vector own = ((vector *)(x.data + r * x.stride))[i * halves + half];
                PIN(own);
                UNROLLED for (int c = 0; c < COLUMNS; c++)
                    multiply_add(format == PAIRED, &sums[4 * r + c], own, w[c]);
            }
        }
    }
}

// to [rows, SPAN] from the outputs that begin at `first`, as far as whole vectors reach.
INLINE void tiles(int format, int rows, float to[ROWS][SPAN + 4], const Linear *layer, Inputs x,
                  Inputs narrow, count first, count size, Fetch *fetch) {
    Fetch ahead = *fetch;
    for (count c = 0; c < size; c += COLUMNS) {
        vector sums[16], totals[16 / LANES];
        UNROLLED for (int i = 0; i < 16; i++) sums[i] = (vector){0};
        const char *weights = layer->weight;
        weights += (first + c) * layer->inputs * (format == FLOAT32 ? 4 : 2);
        accumulate(format, rows, sums, x, weights, layer->inputs, size - c, &ahead);
        if (layer->rank)
            accumulate(FLOAT32, rows, sums, narrow, layer->up + (first + c) * layer->rank,
                       layer->rank, size - c, 0);
        UNROLLED for (int i = 0; i < 16 / LANES; i++) totals[i] = lane_sums(sums + i * LANES);
        UNROLLED for (int r = 0; r < rows; r++) memcpy(to[r] + c, (float *)totals + 4 * r, 16);
    }
    *fetch = ahead;
}

// The product over what is left after the last whole vector.
static float remainder_of(const Linear *layer, const float *x, count output) {
    float sum = 0;
    const count whole = layer->inputs - layer->inputs % per_vector(layer->format);
    for (count i = whole; i < layer->inputs; i++) {
        const count at = output * layer->inputs + i;
        sum += (layer->format == ROUNDED || layer->format == PAIRED ? rounded(x[i]) : x[i]) *
               (layer->format == FLOAT32 ? ((float *)layer->weight)[at]
                                         : widened(((bfloat16 *)layer->weight)[at]));
    }
    return sum;
}

// From one row's sums for the outputs that begin at `first`, to their places in that row.
INLINE void finish(float *row, float *sums, const Linear *layer, count first, count size,
                   count mode) {
    if (layer->stretch)
        for (count c = 0; c < size; c++) sums[c] *= layer->stretch[first + c];
    if (layer->bias)
        for (count c = 0; c < size; c++) sums[c] += layer->bias[first + c];
#pragma omp simd
    for (count c = 0; c < size; c++)
        row[first + c] = mode == ADD ? row[first + c] + sums[c] : sums[c];
}

// Up to SPAN outputs from `first`, for all the rows. `arranged` is x as the weights want it.
static void dot_span(float *out, const float *x, Inputs arranged, Inputs narrow,
                     const Linear *layer, count rows, count first, count mode) {
    const count size = least(SPAN, layer->outputs - first);
    const count bytes = layer->inputs * (layer->format == FLOAT32 ? 4 : 2);
    const count lines = ceil_div(COLUMNS * sizeof(vector), 64) * ceil_div(rows, ROWS);
    Fetch ahead = {(char *)layer->weight + (first + size) * bytes,
                   ceil_div(COLUMNS * sizeof(vector), lines)};
    // The inputs are rounded by now, so the rest is the same.
    const int format = layer->format == ROUNDED || layer->format == INT16 ? WIDENED : layer->format;
    for (count row = 0; row < rows; row += ROWS) {
        float sums[ROWS][SPAN + 4];
        const count height = least(ROWS, rows - row);
        const Inputs own = {arranged.data + row * arranged.stride, arranged.stride};
        const Inputs own_narrow = {narrow.data + row * narrow.stride, narrow.stride};
        // The sums stay in registers only if their number is a constant.
#define CASE(name, n) \
    if (format == name && height == n) \
        tiles(name, n, sums, layer, own, own_narrow, first, size, &ahead);
#define FORMAT(name) CASE(name, 1) CASE(name, 2) CASE(name, 3) CASE(name, 4)
        FORMAT(FLOAT32) FORMAT(WIDENED) FORMAT(PAIRED)

        for (count r = 0; r < height; r++) {
            if (layer->inputs % per_vector(format))
                for (count c = 0; c < size; c++)
                    sums[r][c] += remainder_of(layer, x + (row + r) * layer->inputs, first + c);
            finish(out + (row + r) * layer->outputs, sums[r], layer, first, size, mode);
        }
    }
}

// A row's `narrow` [rank] is down x.
static void project(float *narrow, const float *x, const Linear *layer, count rows) {
    const Linear down = {.weight = layer->down, .inputs = layer->inputs, .outputs = layer->rank};
    const Inputs own = {x, layer->inputs};
    for (count first = 0; first < layer->rank; first += SPAN)
        dot_span(narrow, x, own, own, &down, rows, first, SET);
}

static void by_dots(float *out, float *scratch, const float *x, const Linear *layer, count rows,
                    count mode, count threads) {
    // One vector more, or rows of 1,024 numbers would all compete for one set of the cache.
    const count inputs = layer->inputs, stride = inputs + LANES, format = layer->format;
    float *narrow = scratch + rows * stride;
    const Inputs arranged = format == FLOAT32 ? (Inputs){x, inputs} : (Inputs){scratch, stride};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (count row = 0; row < rows; row += ROWS) {
            const count height = least(ROWS, rows - row);
            for (count r = row; format != FLOAT32 && r < row + height; r++)
                arrange(scratch + r * stride, x + r * inputs, inputs, format);
            project(narrow + row * layer->rank, x + row * inputs, layer, height);
        }
#pragma omp for schedule(guided) nowait
        for (count first = 0; first < layer->outputs; first += SPAN)
            dot_span(out, x, arranged, (Inputs){narrow, layer->rank}, layer, rows, first, mode);
    }
}

// Writes up to LANES rows of x [rows, length] as columns of a panel. Spare ones repeat the last.
// In INT16, the columns' units follow as one more row.
INLINE void to_columns(int format, word *to, const float *x, count rows, count length) {
    float per_unit[LANES] = {0};
    for (int r = 0; format == INT16 && r < LANES; r++) {
        const float *from = x + least(r, rows - 1) * length;
        const Number unit = {unit_of(dot(from, from, length))};
        to[length / 2 * PANEL + r] = unit.bits;
        per_unit[r] = 1 / unit.value;
    }
    for (count i = 0; i < length; i += is_in_pairs(format) ? 2 * LANES : LANES) {
        vector square[LANES];
        for (int r = 0; r < LANES; r++) {
            const float *from = x + least(r, rows - 1) * length + i;
            word *row = (word *)(square + r);
#pragma omp simd
            for (int l = 0; l < LANES; l++) row[l] = word_at(format, from, l, per_unit[r]);
        }
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++, to += PANEL) *(vector *)to = square[l];
    }
}

// The transposed inputs. Each panel has `length` rows: the inputs' `depth`, one for their units,
// and then the narrow.
typedef struct { word *data; count depth, length; } Panels;

// sums [HEIGHT, padded] takes or gains a strip times `depth` rows of the panels, from `first`.
static void across_panels(int format, float *sums, count padded, const Strip *strip,
                          const float *strip_units, Panels panels, count first, count depth,
                          const Ahead *ahead, count mode) {
    for (count row = 0; row < padded; row += PANEL) {
        const word(*panel)[PANEL] = (const word(*)[PANEL])(panels.data + row * panels.length);
        const Units units = {strip_units, (float *)panel[panels.depth]};
        tile(format, least(PANEL, padded - row) / LANES, sums + row, padded, strip, panel + first,
             &units, depth, ahead, mode);
    }
}

// Rounds a strip of bfloat16 pairs to integers. Whole vectors make up its `depth` words.
static void strip_to_int16(word to[HEIGHT][DEPTH], float units[HEIGHT], const Strip *from,
                           count depth) {
    vector squares[LANES < 8 ? 8 : LANES];
    UNROLLED for (int r = 0; r < sizeof squares / sizeof *squares; r++) squares[r] = (vector){0};
    for (count i = 0; i < depth / LANES; i++)
        UNROLLED for (int r = 0; r < HEIGHT; r++) {
            const word *row = from->data + least(r, from->rows - 1) * from->stride;
            squares[r] = add_squares(squares[r], ((vector *)row)[i]);
        }
    UNROLLED for (int r = 0; r < HEIGHT; r += LANES) squares[r] = lane_sums(squares + r);
    for (count r = 0; r < from->rows; r++) {
        const float per_unit = 1 / (units[r] = unit_of(squares[r - r % LANES][r % LANES]));
        const word *row = from->data + r * from->stride;
#pragma omp simd
        for (count i = 0; i < depth; i++) to[r][i] = int16_pair_from(row[i], per_unit);
    }
}

// Up to SPAN outputs from `first`.
static void panel_span(float *out, Panels panels, const Linear *layer, count rows, count first,
                       count mode) {
    const count size = least(SPAN, layer->outputs - first), padded = ceil_div(rows, LANES) * LANES;
    const count rank = layer->rank, depth = panels.depth;
    const int widens = layer->format == WIDENED || layer->format == ROUNDED;
    const int format = widens ? FLOAT32 : layer->format;
    const count step = widens ? 2 : 4, bytes = depth * step;
    ALIGNED float sums[SPAN][padded], units[HEIGHT];
    ALIGNED word converted[HEIGHT][DEPTH];
    if (size < SPAN) memset(sums, 0, sizeof sums);
    for (count c = 0; c < size; c += HEIGHT) {
        const count height = least(HEIGHT, size - c);
        const char *weights = (char *)layer->weight + (first + c) * bytes;
        for (count k = 0; k < depth; k += DEPTH, weights += DEPTH * step) {
            const count part = least(DEPTH, depth - k);
            const Ahead ahead = {weights + HEIGHT * bytes, bytes, step};
            Strip strip = {(word *)weights, depth, height};
            if (format == INT16) strip_to_int16(converted, units, &strip, part);
            for (count r = 0; widens && r < height; r++)
#pragma omp simd
                for (count i = 0; i < part; i++)
                    converted[r][i] = (uint32_t)((bfloat16 *)(weights + r * bytes))[i] << 16;
            if (widens || format == INT16) strip = (Strip){*converted, DEPTH, height};
            across_panels(format, sums[c], padded, &strip, units, panels, k, part, &ahead,
                          k ? ADD : SET);
        }
        if (!rank) continue;
        const Strip up = {(word *)layer->up + (first + c) * rank, rank, height};
        const Ahead ahead = {(char *)(up.data + HEIGHT * rank), 4 * rank, 4};
        across_panels(FLOAT32, sums[c], padded, &up, 0, panels, depth + 1, rank, &ahead, ADD);
    }
    for (count row = 0; row < rows; row += LANES) {
        ALIGNED float by_row[LANES][SPAN];
        for (int c = 0; c < SPAN; c += LANES) {
            vector square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++) square[l] = *(vector *)(sums[c + l] + row);
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) *(vector *)(by_row[l] + c) = square[l];
        }
        for (count r = 0; r < least(LANES, rows - row); r++)
            finish(out + (row + r) * layer->outputs, by_row[r], layer, first, size, mode);
    }
}

static void by_panels(float *out, word *scratch, const float *x, const Linear *layer, count rows,
                      count mode, count threads) {
    const count inputs = layer->inputs, rank = layer->rank;
    const count depth = is_in_pairs(layer->format) ? inputs / 2 : inputs;
    const Panels panels = {scratch, depth, depth + 1 + rank};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (count row = 0; row < rows; row += LANES) {
            const count height = least(LANES, rows - row);
            const float *own = x + row * inputs;
            word *to = scratch + (row - row % PANEL) * panels.length + row % PANEL;
            if (layer->format == PAIRED) to_columns(PAIRED, to, own, height, inputs);
            else if (layer->format == INT16) to_columns(INT16, to, own, height, inputs);
            else if (layer->format == ROUNDED) to_columns(ROUNDED, to, own, height, inputs);
            else to_columns(FLOAT32, to, own, height, inputs);
            float narrow[LANES * rank + 1];
            project(narrow, own, layer, height);
            to_columns(FLOAT32, to + (depth + 1) * PANEL, narrow, height, rank);
        }
#pragma omp for schedule(guided) nowait
        for (count first = 0; first < layer->outputs; first += SPAN)
            panel_span(out, panels, layer, rows, first, mode);
    }
}

// Sets out [rows, outputs] to the layer's result for x [rows, inputs], or adds that to it.
// scratch has inputs + rank + LANES numbers for each row, with the rows rounded up to whole panels.
void linear(float *out, float *scratch, const float *x, const Linear *layer, count rows, count mode,
            count threads) {
    if (rows > LANES + LANES / 4 && layer->inputs % (2 * LANES) == 0)
        by_panels(out, (word *)scratch, x, layer, rows, mode, threads);
    else
        by_dots(out, scratch, x, layer, rows, mode, threads);
}
