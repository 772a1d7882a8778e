// Products of many rows with a matrix that is read as it is stored, in float32 or bfloat16.
//
// This is Goto's method. A thread packs a block of b into its L2 cache, and runs each strip of a's
// rows across it. bfloat16 is converted while it is packed, so no other copy of b ever exists.
// Each sum is taken in an order that depends on neither the number of rows nor the threads.

#include "tile.h"

// A packed block, in words.
#define DEPTH 576
#define COLUMNS 96
// The last blocks are narrower, so that the threads end together.
#define LAST_COLUMNS (PANEL == 16 ? 32 : PANEL)

// Columns of a product, for a copy of its left side to cost next to nothing.
#define WORTH_COPYING 256

// In `scratch`, a row's padding and its unit.
const count spare_words = 17;

#ifdef PAIR_INSTRUCTION
const count has_pair_instruction = 1;
#else
const count has_pair_instruction = 0;
#endif

// Before Zen 3, AMD's cores multiply integers in one pipe, and float32 in two.
#if defined(INT16_INSTRUCTION) && !defined(__znver1__) && !defined(__znver2__)
const count has_fast_int16 = 1;
#else
const count has_fast_int16 = 0;
#endif

// Element (i, j) is at data[i * down + j * across].
typedef struct { const void *data; count down, across; } Operand;
typedef struct { count first, size; } Range;
// Rows of words, `pitch` apart, with their units if they are in INT16.
typedef struct { const word *data; const float *units; count pitch; } Rows;
// a [rows, inner] times b [inner, columns], where a is already rounded as the format says.
typedef struct { Rows a; Operand b; count inner, format; } Product;
typedef word Panel[DEPTH][PANEL];

INLINE uint32_t bits_at(int format, Operand b, count i, count j) {
    const count at = i * b.down + j * b.across;
    return format == FLOAT32 ? ((word *)b.data)[at] : (uint32_t)((bfloat16 *)b.data)[at] << 16;
}

// Packs these rows and columns of b, element by element. Row `inner.first` goes to to[0].
INLINE void pack_plainly(int format, word to[][PANEL], Operand b, Range inner, Range columns) {
    for (count k = 0; k < inner.size; k += format == PAIRED ? 2 : 1, to++) {
        const count i = inner.first + k, next = i + (k + 1 < inner.size);
        const uint32_t kept = next > i ? 0xffff0000 : 0;
#pragma omp simd
        for (count c = 0; c < columns.size; c++) {
            const uint32_t own = bits_at(format, b, i, columns.first + c);
            (*to)[c] = format == PAIRED
                           ? own >> 16 | (bits_at(format, b, next, columns.first + c) & kept)
                           : own;
        }
    }
}

// The same for a whole panel whose columns are contiguous, as a linear layer's weights are, by
// transposing squares of words. Returns how many of the rows that took care of.
INLINE count pack_transposed(int format, Panel to, Operand b, Range inner, count first) {
    const count bytes = format == FLOAT32 ? 4 : 2, step = sizeof(vector) / bytes;
    for (int v = 0; v < VECTORS; v++)
        for (count k = 0; k + step <= inner.size; k += step) {
            const char *from = b.data;
            from += (inner.first + k + (first + v * LANES) * b.across) * bytes;
            vector square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = *(vector *)(from + i * b.across * bytes);
                __builtin_prefetch(from + (i + PANEL) * b.across * bytes, 0, 2);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (format == FLOAT32 || format == PAIRED) {
                    ((vector *)to[k * bytes / 4 + i])[v] = square[i];
                } else {
                    ((vector *)to[k + 2 * i])[v] = firsts(square[i]);
                    ((vector *)to[k + 2 * i + 1])[v] = seconds(square[i]);
                }
        }
    return inner.size - inner.size % step;
}

INLINE void pack_block(int format, Panel *block, Operand b, Range inner, Range columns) {
    const count whole = columns.size / PANEL, per_word = format == PAIRED ? 2 : 1;
    if (b.across == 1)  // Row by row, which is the order in memory.
        for (count k = 0; k < inner.size; k += 2)
            for (count p = 0; p < whole; p++) {
                const count ahead = (inner.first + k + 16) * b.down + columns.first + p * PANEL;
                const count bytes = format == FLOAT32 ? 4 : 2;
                for (count i = 0; i < 2; i++)
                    for (count at = 0; at < PANEL * bytes; at += 64)
                        __builtin_prefetch((char *)b.data + (ahead + i * b.down) * bytes + at);
                pack_plainly(format, block[p] + k / per_word, (Operand){b.data, b.down, 1},
                             (Range){inner.first + k, least(2, inner.size - k)},
                             (Range){columns.first + p * PANEL, PANEL});
            }
    for (count p = b.across == 1 ? whole : 0; p * PANEL < columns.size; p++) {
        const Range own = {columns.first + p * PANEL, least(PANEL, columns.size - p * PANEL)};
        count done = 0;
        if (p == whole) memset(block[p], 0, ceil_div(inner.size, per_word) * sizeof *block[p]);
        else if (b.down == 1) done = pack_transposed(format, block[p], b, inner, own.first);
        pack_plainly(format, block[p] + done / per_word, b,
                     (Range){inner.first + done, inner.size - done}, own);
    }
}

// Turns a panel's bfloat16s into integers, with a unit for each column.
static void panel_to_int16(Panel panel, float units[PANEL], count depth) {
    vector squares[VECTORS] = {0};
    for (count k = 0; k < depth; k++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            squares[v] = add_squares(squares[v], ((vector *)panel[k])[v]);
    float per_unit[PANEL];
    for (int c = 0; c < PANEL; c++)
        per_unit[c] = 1 / (units[c] = unit_of(squares[c / LANES][c % LANES]));
    for (count k = 0; k < depth; k++)
#pragma omp simd
        for (int c = 0; c < PANEL; c++) panel[k][c] = int16_pair_from(panel[k][c], per_unit[c]);
}

// A tile of which only `columns` and the strip's own rows may be written.
static void ragged_tile(int format, count columns, float *to, count stride, const Strip *strip,
                        Panel panel, const Units *units, count depth, const Ahead *ahead,
                        count mode) {
    ALIGNED float sums[HEIGHT][PANEL];
    tile(format, ceil_div(columns, LANES), *sums, PANEL, strip, panel, units, depth, ahead, SET);
    for (count r = 0; r < strip->rows; r++, to += stride)
#pragma omp simd
        for (count c = 0; c < columns; c++) to[c] = mode == ADD ? sums[r][c] + to[c] : sums[r][c];
}

// One thread's rows and columns of the product.
INLINE void part(int format, float *out, count stride, Rows a, Operand b, Range rows, count inner,
                 Range columns, count mode) {
    ALIGNED Panel block[COLUMNS / PANEL];
    ALIGNED float column_units[COLUMNS];
    const int per_word = 1 + is_in_pairs(format), held = format == WIDENED ? FLOAT32 : format;
    const count length = ceil_div(inner, per_word), end = rows.first + rows.size;
    const count step = ceil_div(inner, ceil_div(length, DEPTH) * 32) * 32;
    for (count k = 0; k < inner; k += step, mode = ADD) {
        const Range slice = {k, least(step, inner - k)};
        const count depth = ceil_div(slice.size, per_word);
        pack_block(format == INT16 ? PAIRED : format, block, b, slice, columns);
        for (count c = 0; format == INT16 && c < columns.size; c += PANEL)
            panel_to_int16(block[c / PANEL], column_units + c, depth);
        for (count r = rows.first; r < end; r += HEIGHT) {
            const word *start = a.data + r * a.pitch + k / per_word;
            const Strip strip = {start, a.pitch, least(HEIGHT, end - r)};
            const Ahead ahead = {(char *)(strip.data + HEIGHT * a.pitch), 4 * a.pitch, 4};
            for (count c = 0; c < columns.size; c += PANEL) {
                float *to = out + r * stride + columns.first + c;
                const count width = least(PANEL, columns.size - c);
                const Units units = {format == INT16 ? a.units + r : 0, column_units + c};
                Panel *own = block + c / PANEL;
                if (strip.rows < HEIGHT || width % LANES)
                    ragged_tile(held, width, to, stride, &strip, *own, &units, depth, &ahead, mode);
                else
                    tile(held, width / LANES, to, stride, &strip, *own, &units, depth, &ahead,
                         mode);
            }
        }
    }
}

static void any_part(float *out, count stride, const Product *product, Range rows, Range columns,
                     count mode) {
#define PART(name) \
    part(name, out, stride, product->a, product->b, rows, product->inner, columns, mode)
    if (product->format == FLOAT32) PART(FLOAT32);
    else if (product->format == PAIRED) PART(PAIRED);
    else if (product->format == INT16) PART(INT16);
    else PART(WIDENED);
}

// Sets out [rows, columns] to the sum of some products, or adds that to it. A block of the result
// stays in the cache from one product to the next.
static void sum_products(float *out, const Product *products, count terms, count rows,
                         count columns, count mode, count threads) {
    // Threads share the columns, so that each block is packed once, and the rows if those are few.
    const count wide = columns / COLUMNS > threads ? columns / COLUMNS - threads : 0;
    const count blocks = wide + ceil_div(columns - wide * COLUMNS, LAST_COLUMNS);
    const count height = ceil_div(rows, ceil_div(2 * threads, blocks) * HEIGHT) * HEIGHT;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (count block = 0; block < blocks; block++)
        for (count row = 0; row < rows; row += height) {
            const count before = least(block, wide);
            const count first = before * COLUMNS + (block - before) * LAST_COLUMNS;
            const count width = block < wide ? COLUMNS : LAST_COLUMNS;
            const Range own = {first, least(width, columns - first)};
            const Range band = {row, least(height, rows - row)};
            for (count term = 0; term < terms; term++)
                any_part(out, columns, products + term, band, own, term ? ADD : mode);
        }
}

// Writes a row as the format wants it, with an odd length padded. Returns its unit in INT16.
INLINE float round_row(int format, word *to, const float *x, count length) {
    const float unit = format == INT16 ? unit_of(dot(x, x, length)) : 1, per_unit = 1 / unit;
    const count words = is_in_pairs(format) ? length / 2 : length;
#pragma omp simd
    for (count i = 0; i < words; i++) to[i] = word_at(format, x, i, per_unit);
    if (is_in_pairs(format) && length % 2)
        to[words] = word_at(format, (float[]){x[length - 1], 0}, 0, per_unit);
    return unit;
}

// Returns a [rows, inner] as a product with `columns` reads it, which may be a copy in `scratch`.
static Rows left_side(word *scratch, const float *a, count rows, count inner, count columns,
                      count format, count threads) {
    // Rows that are whole pages apart would all compete for one set of the cache.
    const count length = is_in_pairs(format) ? ceil_div(inner, 2) : inner;
    const count pitch = length % 1024 || columns < WORTH_COPYING ? length : length + 16;
    if (format <= WIDENED && pitch == inner) return (Rows){(word *)a, 0, inner};
    float *units = (float *)scratch + rows * pitch;
#pragma omp parallel for num_threads(threads) if (rows * inner > 16384)
    for (count row = 0; row < rows; row++) {
#define ROUND(name) round_row(name, scratch + row * pitch, a + row * inner, inner)
        units[row] = format == INT16     ? ROUND(INT16)
                     : format == PAIRED  ? ROUND(PAIRED)
                     : format == ROUNDED ? ROUND(ROUNDED)
                                         : ROUND(FLOAT32);
    }
    return (Rows){scratch, units, pitch};
}

// Sets out [rows, columns] to a [rows, inner] times b [inner, columns], or adds that to it. b is as
// `format` says. scratch has inner + spare_words numbers for each row, and `inner` is not 0.
void matmul(float *out, word *scratch, const float *a, const void *b, count b_down, count b_across,
            count rows, count inner, count columns, count format, count mode, count threads) {
    const Rows left = left_side(scratch, a, rows, inner, columns, format, threads);
    const Product product = {left, {b, b_down, b_across}, inner, format};
    sum_products(out, &product, 1, rows, columns, mode, threads);
}

// As `matmul`, with a LoRA update in float32. Sets narrow [rows, rank] to scale * a * down, and out
// to a * b + narrow * up. `factors` are b, down [inner, rank] and up [rank, columns].
void adapted_matmul(float *out, float *narrow, word *scratch, const float *a,
                    const Operand *factors, count rows, count inner, count columns, count rank,
                    count format, float scale, count threads) {
    const Product projection = {{(word *)a, 0, inner}, factors[1], inner, FLOAT32};
    sum_products(narrow, &projection, 1, rows, rank, SET, threads);
    for (count i = 0; i < rows * rank; i++) narrow[i] *= scale;
    const Product products[] = {
        {left_side(scratch, a, rows, inner, columns, format, threads), factors[0], inner, format},
        {{(word *)narrow, 0, rank}, factors[2], rank, FLOAT32},
    };
    sum_products(out, products, 2, rows, columns, SET, threads);
}
