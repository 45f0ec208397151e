/* What lies between the matrix products of a transformer, each in one pass over its data, and
 * the products themselves where oneDNN is slow.
 *
 * A token's results never depend on which other tokens are computed with it.
 */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define KEYS 8       /* attended to at once, which hides the latency of a multiplication */
#define FEW_ROWS 8   /* that are not worth waking another thread for */
#define LOWEST -1e30f

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));

static inline Floats all(float x) { return x - (Floats){0}; }

static inline Floats where(Ints is_so, Floats yes, Floats no) {
    return (Floats)((is_so & (Ints)yes) | (~is_so & (Ints)no));
}

static inline Floats larger(Floats a, Floats b) { return where(a > b, a, b); }

/* e^x is 2^n e^r for a whole n and a small r, and e^r is its Taylor series. */
static inline Floats exponential(Floats x) {
    x = -larger(-larger(x, all(-87)), all(-87));
    Ints biased = __builtin_convertvector(x * 1.44269504f + 127.5f, Ints);
    Floats n = __builtin_convertvector(biased - 127, Floats);
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, for precision */
    Floats series = all(1);
    for (int term = 7; term > 0; term--) series = 1 + series * r * (1.0f / term);
    return series * (Floats)(biased << 23);
}

void rms_norm(const float *x, const float *weight, float *out, int64_t rows, int64_t width,
              float epsilon) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        const float *own = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) squares += own[i] * own[i];
        float scale = 1 / sqrtf(squares / width + epsilon);
        for (int64_t i = 0; i < width; i++) out[row * width + i] = own[i] * scale * weight[i];
    }
}

/* Each row of `both` is the gate and then the values. `width` is a multiple of 16, so that
 * all rows are aligned as torch aligns the first. */
void swiglu(const float *both, float *out, int64_t rows, int64_t width) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        const Floats *gate = (const Floats *)(both + 2 * row * width), *up = gate + width / LANES;
        for (int64_t i = 0; i < width / LANES; i++)
            ((Floats *)(out + row * width))[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
    }
}

/* Rotary positions, in place, for the first `rotated` of each row's heads. */
void rotate(float *x, const float *cosines, const float *sines, int64_t rows, int64_t heads,
            int64_t rotated, int64_t size) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0; head < rotated; head++) {
            float *first = x + (row * heads + head) * size, *second = first + size / 2;
#pragma omp simd
            for (int64_t i = 0; i < size / 2; i++) {
                float a = first[i], b = second[i];
                first[i] = a * cosines[row * size + i] - b * sines[row * size + i];
                second[i] = b * cosines[row * size + i] + a * sines[row * size + i];
            }
        }
}

/* As `quantised` in int8.py. The Hadamard transform mixes `parts` equal parts. */
void quantise(const float *x, uint8_t *out, float *scales, int64_t rows, int64_t width,
              int64_t parts) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        float rotated[width], largest = 1e-30f;
        memcpy(rotated, x + row * width, sizeof rotated);
        for (int64_t half = width / 2; half * parts >= width; half /= 2) {
            for (float *first = rotated; first < rotated + width; first += 2 * half)
#pragma omp simd
                for (int64_t i = 0; i < half; i++) {
                    float a = first[i], b = first[half + i];
                    first[i] = a + b, first[half + i] = a - b;
                }
        }
#pragma omp simd reduction(max : largest)
        for (int64_t i = 0; i < width; i++)
            largest = fabsf(rotated[i]) > largest ? fabsf(rotated[i]) : largest;
        float stretch = 127 / largest;
        uint8_t *restrict own = out + row * width;
        for (int64_t i = 0; i < width; i++) own[i] = (int32_t)(rotated[i] * stretch + 128.5f);
        scales[row] = largest / 127 / sqrtf(parts);
    }
}

#if defined(__AVX2__)
#include <immintrin.h>

#define PANEL 16         /* outputs, which fill two vectors */
#define TILE 4           /* rows, so that their sums stay in registers */
#define CACHED_ROWS 128  /* that stay in the cache while all the weights pass */

/* Unsigned bytes times 7-bit weights, which are (outputs / PANEL, width / 4, PANEL, 4). */
void multiply(const uint8_t *x, const int8_t *weights, const float *bias, float *out, int64_t rows,
              int64_t width, int64_t outputs) {
    for (int64_t start = 0; start < rows; start += CACHED_ROWS) {
        int64_t end = start + CACHED_ROWS < rows ? start + CACHED_ROWS : rows;
        int64_t tiles = (end - start + TILE - 1) / TILE, pace = (4 * PANEL + tiles - 1) / tiles;
#pragma omp parallel for schedule(guided, 8)
        for (int64_t column = 0; column < outputs; column += PANEL) {
            const __m256i *panel = (const __m256i *)(weights + column * width);
            const int8_t *ahead = weights + (column + PANEL) * width;
            for (int64_t first = start; first < end; first += TILE) {
                const uint8_t *tile[TILE]; /* the last row fills what is left of it */
                for (int row = 0; row < TILE; row++)
                    tile[row] = x + (first + row < end ? first + row : end - 1) * width;
                __v8si sums[TILE][2] = {0};
                for (int64_t i = 0; i < width; i += 4, ahead += pace) {
                    __builtin_prefetch(ahead, 0, 2); /* the next panel arrives as this one ends */
                    for (int row = 0; row < TILE; row++) {
                        __m256i four = _mm256_broadcastd_epi32(_mm_loadu_si32(tile[row] + i));
                        for (int half = 0; half < 2; half++) {
                            __m256i pairs = _mm256_maddubs_epi16(four, panel[i / 2 + half]);
                            sums[row][half] += (__v8si)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                        }
                    }
                }
                for (int row = 0; row < TILE && first + row < end; row++)
                    for (int i = 0; i < PANEL; i++)
                        out[(first + row) * outputs + column + i] =
                            sums[row][i / 8][i % 8] + bias[column + i];
            }
        }
    }
}
#endif

/* In place. `bias` may be null. */
void rescale(float *x, const float *row_scales, const float *column_scales, const float *bias,
             int64_t rows, int64_t width) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        float *restrict own = x + row * width;
        for (int64_t i = 0; i < width; i++)
            own[i] = own[i] * row_scales[row] * column_scales[i] + (bias ? bias[i] : 0);
    }
}

/* Attention reads the cache where it lies. Each lane of a vector is one query, so the queries of
 * neighbouring tokens read the prefix that they share only once. */

typedef struct {
    int32_t slot;
    int32_t readers; /* a bit for each lane that attends to it */
} Key;

/* The keys of some lanes, by position. `places` has each token's row in `table` and its position. */
static int64_t list_keys(Key *keys, const int32_t *table, int64_t table_width, const int64_t *places,
                         int64_t first, int64_t lanes, int64_t groups, int64_t window) {
    const int32_t *paths[LANES];
    int32_t readers[LANES] = {0};
    int64_t ends[LANES], start = INT64_MAX, end = 0, count = 0, tokens = 0;
    for (int64_t lane = 0; lane < lanes; lane++) {
        int64_t token = (first + lane) / groups, own = token - first / groups;
        paths[own] = table + places[2 * token] * table_width;
        ends[own] = places[2 * token + 1] + 1;
        readers[own] |= 1 << lane;
        tokens = own + 1;
        if (ends[own] - window < start) start = ends[own] - window;
        if (ends[own] > end) end = ends[own];
    }
    for (int64_t at = start < 0 ? 0 : start; at < end; at++)
        for (int64_t token = 0; token < tokens; token++) {
            if (at >= ends[token] || at < ends[token] - window) continue;
            if (!count || keys[count - 1].slot != paths[token][at])
                keys[count++] = (Key){paths[token][at], 0};
            keys[count - 1].readers |= readers[token];
        }
    while (count % KEYS) keys[count++] = (Key){keys[0].slot, 0};
    return count;
}

/* Points `rows` at one head of the next KEYS keys or values, in float32. */
static inline void fetch(const float **rows, float *widened, const char *head, const Key *keys,
                         const Key *end, int64_t slot_bytes, int64_t size, int is_half) {
    for (int k = 0; k < KEYS; k++) {
        for (int64_t at = 0; keys + 2 * KEYS < end && at < size * (is_half ? 2 : 4); at += 64)
            __builtin_prefetch(head + keys[2 * KEYS + k].slot * slot_bytes + at);
        const void *entry = head + keys[k].slot * slot_bytes;
        rows[k] = is_half ? widened + k * size : entry;
        if (!is_half) continue;
#pragma omp simd
        for (int64_t i = 0; i < size; i++) { /* bfloat16 is the upper half of a float */
            union { uint32_t bits; float value; } wide = {(uint32_t)((const uint16_t *)entry)[i] << 16};
            widened[k * size + i] = wide.value;
        }
    }
}

/* `queries` and `out` are (tokens, heads, size), and `pool` is (slots, 2, key heads, size).
 * Returns whether memory sufficed. */
int attend(const float *queries, const char *pool, float *out, const int32_t *table,
           const int64_t *places, const float *sinks, int64_t tokens, int64_t query_stride,
           int64_t key_heads, int64_t groups, int64_t size, int64_t is_half, int64_t table_width,
           int64_t window, float scale, float cap) {
    int64_t head_bytes = size * (is_half ? 2 : 4), slot_bytes = 2 * key_heads * head_bytes;
    int64_t tiles = (tokens * groups + LANES - 1) / LANES, most_keys = KEYS;
    for (int64_t token = 0; token < tokens; token++)
        if ((places[2 * token + 1] + 1) * LANES + KEYS > most_keys)
            most_keys = (places[2 * token + 1] + 1) * LANES + KEYS;
    Ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    int enough = 1;

#pragma omp parallel reduction(& : enough)
    {
        Key *keys = malloc(most_keys * sizeof(Key));
        Floats *scores = aligned_alloc(sizeof(Floats), most_keys * sizeof(Floats)), query[size], sum[size];
        _Alignas(64) float widened[KEYS * size];
        const float *rows[KEYS];
        int64_t listed = -1, count = 0;
        enough = keys && scores;

#pragma omp for schedule(dynamic, tiles > 8 ? key_heads : 1)
        for (int64_t task = 0; task < tiles * key_heads; task++) {
            if (!enough) continue;
            int64_t first = task / key_heads * LANES, head = task % key_heads;
            int64_t lanes = tokens * groups - first < LANES ? tokens * groups - first : LANES;
            if (listed != first)
                count = list_keys(keys, table, table_width, places, first, lanes, groups, window);
            listed = first;

            Floats sink = all(LOWEST);
            memset(query, 0, sizeof query), memset(sum, 0, sizeof sum);
            for (int64_t lane = 0; lane < lanes; lane++) {
                int64_t token = (first + lane) / groups, own = head * groups + (first + lane) % groups;
                for (int64_t i = 0; i < size; i++)
                    query[i][lane] = scale * queries[token * query_stride + own * size + i];
                if (sinks) sink[lane] = sinks[own];
            }

            Floats highest = sink;
            const char *entries = pool + head * head_bytes;
            for (int64_t at = 0; at < count; at += KEYS) {
                fetch(rows, widened, entries, keys + at, keys + count, slot_bytes, size, is_half);
                Floats dots[KEYS] = {0};
                for (int64_t i = 0; i < size; i++)
                    for (int k = 0; k < KEYS; k++) dots[k] += query[i] * rows[k][i];
                for (int k = 0; k < KEYS; k++) {
                    Floats score = dots[k];
                    if (cap) score = cap - 2 * cap / (1 + exponential(score * (2 / cap))); /* tanh */
                    scores[at + k] = where((bits & keys[at + k].readers) != 0, score, all(LOWEST));
                    highest = larger(highest, scores[at + k]);
                }
            }

            Floats total = where(sink > LOWEST, exponential(sink - highest), all(0));
            entries += key_heads * head_bytes;
            for (int64_t at = 0; at < count; at += KEYS) {
                fetch(rows, widened, entries, keys + at, keys + count, slot_bytes, size, is_half);
                Floats weights[KEYS];
                for (int k = 0; k < KEYS; k++) {
                    /* Masked keys weigh nothing, and so do those whose products would underflow. */
                    Floats below = scores[at + k] - highest;
                    total += weights[k] = where(below > -60, exponential(below), all(0));
                }
                for (int64_t i = 0; i < size; i++) {
                    Floats own = sum[i];
                    for (int k = 0; k < KEYS; k++) own += weights[k] * rows[k][i];
                    sum[i] = own;
                }
            }

            for (int64_t i = 0; i < size; i++) sum[i] /= total;
            for (int64_t lane = 0; lane < lanes; lane++) {
                int64_t token = (first + lane) / groups, own = head * groups + (first + lane) % groups;
                for (int64_t i = 0; i < size; i++)
                    out[(token * key_heads * groups + own) * size + i] = sum[i][lane];
            }
        }
        free(keys), free(scores);
    }
    return enough;
}
