/* The four convolutions of the paper's CNN, with their gradients. See fast_cnn.py.
 *
 * Each includes its ReLU, and the second and fourth their pooling and dropout. Images are
 * channels last and float32. The algorithm is Winograd's F(4x4, 3x3), as in Lavin and Gray
 * (CVPR 2016): a 4x4 tile of output is A'[(G w G') * (B' d B)]A, for the 6x6 input d.
 */
#include <immintrin.h>
#include <string.h>

typedef float vec __attribute__((vector_size(32), aligned(4)));
typedef int mask __attribute__((vector_size(32), aligned(4)));
#define INLINE static inline __attribute__((always_inline))
#define AT(p) (*(vec *)(p))
#define EACH(i, n) _Pragma("GCC unroll 12") for (int i = 0; i < (n); i++)

/* Tiles are transformed CHUNK at a time. The 16 spreads planes over the cache's sets. */
enum { CHUNK = 32, WIDEST = 64 };
#define PLANE(channels) (CHUNK * (channels) + 16)
#define ALIGNED __attribute__((aligned(64)))
static float inputs[36 * PLANE(WIDEST)] ALIGNED, outputs[36 * PLANE(WIDEST)] ALIGNED;
static float zeros[WIDEST], discarded[WIDEST];
static const vec ZERO;
static const mask BITS = {1, 2, 4, 8, 16, 32, 64, 128};

INLINE vec keep(vec v, mask where) { return (vec)((mask)v & where); }

INLINE void panel(int rows, int k, const float *a, int down, int across, const float *b,
                  float *c, int n, int add) {
    vec sum[6][2];
    EACH(i, rows) EACH(j, 2) sum[i][j] = add ? AT(c + i * n + 8 * j) : ZERO;
    _Pragma("GCC unroll 4") for (int p = 0; p < k; p++) {
        vec left = AT(b + p * n), right = AT(b + p * n + 8);
        EACH(i, rows) {
            vec factor = _mm256_broadcast_ss(a + i * down + p * across);
            sum[i][0] += factor * left;
            sum[i][1] += factor * right;
        }
    }
    EACH(i, rows) EACH(j, 2) AT(c + i * n + 8 * j) = sum[i][j];
}

/* c = a b, or c += a b. a is m x k with the given strides; m is a multiple of 4. */
INLINE void product(int m, int n, int k, const float *a, int down, int across,
                    const float *b, float *c, int add) {
    for (int i = 0, rows; i < m; i += rows) {
        rows = m - i == 4 || m - i == 8 ? 4 : 6;
        for (int j = 0; j < n; j += 16)
            if (rows == 6)
                panel(6, k, a + i * down, down, across, b + j, c + i * n + j, n, add);
            else
                panel(4, k, a + i * down, down, across, b + j, c + i * n + j, n, add);
    }
}

/* The four one-dimensional maps, from d to r with a stride for each. */
INLINE void by_bt(const vec *d, int s, vec *r, int t) {
    vec a = d[4 * s] - 4 * d[2 * s], b = d[3 * s] - 4 * d[s];
    vec c = d[4 * s] - d[2 * s], e = d[3 * s] - d[s];
    r[0] = 4 * (d[0] - d[2 * s]) + c, r[5 * t] = d[5 * s] - d[3 * s] - 4 * e;
    r[t] = a + b, r[2 * t] = a - b, r[3 * t] = c + 2 * e, r[4 * t] = c - 2 * e;
}

INLINE void by_b(const vec *d, int s, vec *r, int t) {
    vec a = d[s] + d[2 * s], b = d[s] - d[2 * s], first = d[0], last = d[5 * s];
    vec c = d[3 * s] + d[4 * s], e = d[3 * s] - d[4 * s];
    r[0] = 4 * first, r[t] = 4 * (last - b) - 2 * e, r[2 * t] = -5 * first - 4 * a - c;
    r[3 * t] = b + 2 * e - 5 * last, r[4 * t] = first + a + c, r[5 * t] = last;
}

INLINE void by_at(const vec *d, int s, vec *r, int t) {
    vec a = d[s] + d[2 * s], b = d[s] - d[2 * s];
    vec c = d[3 * s] + d[4 * s], e = d[3 * s] - d[4 * s];
    r[0] = d[0] + a + c, r[t] = b + 2 * e;
    r[2 * t] = a + 4 * c, r[3 * t] = b + 8 * e + d[5 * s];
}

INLINE void by_a(const vec *d, int s, vec *r, int t) {
    vec a = d[0] + d[2 * s], b = d[s] + d[3 * s], last = d[3 * s];
    vec c = d[0] + 4 * d[2 * s], e = d[s] + 4 * last;
    r[0] = d[0], r[t] = a + b, r[2 * t] = a - b;
    r[3 * t] = c + 2 * e, r[4 * t] = c - 2 * e, r[5 * t] = last;
}

/* The 36 pixels that a tile reads; those beyond the image's edge are `outside`. */
INLINE void locate(float *x, int tile, int side, int width, float *outside, float **at) {
    int per_row = side / 4, image = tile / (per_row * per_row);
    int top = tile / per_row % per_row * 4 - 1, left = tile % per_row * 4 - 1;
    EACH(i, 6) EACH(j, 6) {
        unsigned row = top + i, column = left + j;
        int inside = row < (unsigned)side && column < (unsigned)side;
        at[6 * i + j] =
            inside ? x + (((long)image * side + row) * side + column) * width : outside;
    }
}

/* Where a tile's output starts, if the tile gives size x size pixels. */
INLINE long corner(int tile, int side, int width, int size) {
    int per_row = side / 4;
    return ((long)(tile / per_row) * size * per_row + tile % per_row) * size * width;
}

INLINE void read_tiles(float *x, int first, int count, int side, int in) {
    for (int t = 0; t < count; t++) {
        float *at[36];
        locate(x, first + t, side, in, zeros, at);
        for (int c = 0; c < in; c += 8) {
            vec half[36], d[6], *to = (vec *)(inputs + t * in + c);
            EACH(j, 6) {
                EACH(i, 6) d[i] = AT(at[6 * i + j] + c);
                by_bt(d, 1, half + j, 6);
            }
            EACH(i, 6) by_bt(half + 6 * i, 1, to + 6 * i * PLANE(in) / 8, PLANE(in) / 8);
        }
    }
}

/* `winner` gets the place of each pooled value in its 2x2 square. `kept` has a bit for
 * each output, or is null for no dropout. */
INLINE void forward(int images, int side, int in, int out, int pool, float *x, float *u,
                    float *bias, unsigned char *kept, float *y, int *winner) {
    int tiles = images * side * side / 16, size = pool ? 2 : 4, plane = PLANE(out) / 8;
    for (int first = 0; first < tiles; first += CHUNK) {
        int count = tiles - first < CHUNK ? tiles - first : CHUNK;
        read_tiles(x, first, count, side, in);
        for (int p = 0; p < 36; p++)
            product(count, out, in, inputs + p * PLANE(in), in, 1, u + p * in * out,
                    outputs + p * PLANE(out), 0);
        for (int t = 0; t < count; t++)
            for (int c = 0; c < out; c += 8) {
                vec half[24], r[16], *from = (vec *)(outputs + t * out + c);
                EACH(j, 6) by_at(from + j * plane, 6 * plane, half + j, 6);
                EACH(i, 4) by_at(half + 6 * i, 1, r + 4 * i, 1);
                long start = corner(first + t, side, out, size) + c;
                EACH(i, size) EACH(j, size) {
                    long to = start + (i * side / 4 * size + j) * out;
                    vec *square = r + (4 * i + j) * (pool ? 2 : 1), best = *square;
                    mask place = {0};
                    if (pool) {
                        EACH(q, 4) {
                            vec rival = square[q / 2 * 4 + q % 2];
                            mask wins = rival > best;
                            place = (place & ~wins) | (q & wins);
                            best = _mm256_max_ps(rival, best);
                        }
                        *(mask *)(winner + to) = place;
                    }
                    best = _mm256_max_ps(ZERO, best + AT(bias + c));
                    if (pool && kept) best = keep(2 * best, (kept[to / 8] & BITS) != 0);
                    AT(y + to) = best;
                }
            }
    }
}

/* The third layer's gradients, by the transposed maps. Writes dx, and adds to du and
 * dbias. ut is u with each plane transposed. */
void backward_third(int images, float *x, float *ut, float *y, float *dy, float *dx,
                    float *du, float *dbias) {
    const int side = 16, in = 32, out = 64, per_image = 16, tiles = images * per_image;
    for (int first = 0; first < tiles; first += CHUNK) {
        int count = tiles - first < CHUNK ? tiles - first : CHUNK, plane = PLANE(out) / 8;
        for (int t = 0; t < count; t++)
            for (int c = 0; c < out; c += 8) {
                vec half[24], r[16], total = ZERO, *to = (vec *)(outputs + t * out + c);
                long start = corner(first + t, side, out, 4) + c;
                EACH(i, 4) EACH(j, 4) {
                    long from = start + (i * side + j) * out;
                    total += r[4 * i + j] = keep(AT(dy + from), AT(y + from) > ZERO);
                }
                AT(dbias + c) += total;
                EACH(j, 4) by_a(r + j, 4, half + j, 4);
                EACH(i, 6) by_a(half + 4 * i, 1, to + 6 * i * plane, plane);
            }
        read_tiles(x, first, count, side, in);
        for (int p = 0; p < 36; p++) {
            float *v = inputs + p * PLANE(in), *dm = outputs + p * PLANE(out);
            product(in, out, count, v, 1, in, dm, du + p * in * out, 1);
            product(count, in, out, dm, out, 1, ut + p * in * out, v, 0);
        }
        plane = PLANE(in) / 8;
        for (int t = 0; t < count; t++) {
            float *at[36];
            if ((first + t) % per_image == 0)
                memset(dx + (first + t) * 16L * in, 0, sizeof(float) * side * side * in);
            locate(dx, first + t, side, in, discarded, at);
            for (int c = 0; c < in; c += 8) {
                vec half[36], r[6], *from = (vec *)(inputs + t * in + c);
                EACH(j, 6) by_b(from + j * plane, 6 * plane, half + j, 6);
                EACH(i, 6) {
                    by_b(half + 6 * i, 1, r, 1);
                    EACH(j, 6) AT(at[6 * i + j] + c) += r[j];
                }
            }
        }
    }
}

/* Pooling, ReLU and dropout leave at most about one gradient in eight above zero, so a
 * pooled layer visits those one by one. Writes dx, and adds to dw and dbias. */
INLINE void backward_pooled(int images, int side, int width, float *x, float *w, float *y,
                            int *winner, float *dy, float *dx, float *dw, float *dbias) {
    typedef struct { int place, channel; float value; } entry;
    static entry all[16 * 16 * 32], by_channel[WIDEST][16 * 16 + 1];
    const int half = side / 2, line = side * width, padded = line + 2 * width;
    static float framed[2][34 * 34 * 32] ALIGNED; /* a layer each: the frame stays zero */
    float *image = framed[side == 32], *gradient = outputs;
    for (int n = 0; n < images; n++) {
        int total = 0, counts[WIDEST] = {0};
        for (int i = 0; i < half * half * width; i += 32, y += 32, dy += 32, winner += 32) {
            unsigned live = 0;
            EACH(v, 4) {
                mask above = (AT(y + 8 * v) > ZERO) & (AT(dy + 8 * v) != ZERO);
                live |= (unsigned)_mm256_movemask_ps((vec)above) << 8 * v;
            }
            int square = i / width / half * 2 * padded + i / width % half * 2 * width;
            for (; live; live &= live - 1) {
                int j = __builtin_ctz(live), c = i % width + j;
                int place = square + (winner[j] >> 1) * padded + (winner[j] & 1) * width;
                all[total++] = by_channel[c][counts[c]++] = (entry){place, c, dy[j]};
                dbias[c] += dy[j];
            }
        }
        for (int i = 0; i < side; i++, x += line)
            memcpy(image + (i + 1) * padded + width, x, sizeof(float) * line);
        memset(gradient, 0, sizeof(float) * (side + 2) * padded);
        /* A filter is handled 96 weights at a time: all or half of one of its rows. */
        for (int part = 0; part < 9 * width; part += 96) {
            int shift = part / (3 * width) * padded + part % (3 * width);
            for (int c = 0; c < width; c++) {
                vec sum[12], *to = (vec *)(dw + c * 9 * width + part);
                EACH(v, 12) sum[v] = to[v];
                for (entry *e = by_channel[c]; e < by_channel[c] + counts[c]; e++)
                    EACH(v, 12) sum[v] += e->value * AT(image + e->place + shift + 8 * v);
                EACH(v, 12) to[v] = sum[v];
            }
            for (int i = 0; i < total; i++) {
                entry e = all[i];
                vec *to = (vec *)(gradient + e.place + shift);
                vec *from = (vec *)(w + e.channel * 9 * width + part);
                EACH(v, 12) to[v] += e.value * from[v];
            }
        }
        for (int i = 0; i < side; i++, dx += line)
            memcpy(dx, gradient + (i + 1) * padded + width, sizeof(float) * line);
    }
}

/* The first layer has too few channels to gain from the transform. It multiplies one row
 * of patches at a time: 27 values from the zero-padded x, and a 1 for the bias. */
INLINE void read_patches(float *top, float *patches) {
    for (int j = 0; j < 32; j++) {
        EACH(i, 3) memcpy(patches + 28 * j + 9 * i, top + (34 * i + j) * 3, 36);
        patches[28 * j + 27] = 1;
    }
}

/* The first two layers go image by image, so that h, between them, stays in the cache. */
enum { PADDED = 34 * 34 * 3, HIDDEN = 32 * 32 * 32, POOLED = 16 * 16 * 32 };

void forward_stem(int images, float *x, float *w, float *h, float *u, float *bias,
                  unsigned char *kept, float *y, int *winner) {
    for (long n = 0; n < images; n++, x += PADDED, h += HIDDEN) {
        for (int row = 0; row < 32; row++) {
            read_patches(x + row * 34 * 3, inputs);
            product(32, 32, 28, inputs, 28, 1, w, outputs, 0);
            for (int i = 0; i < 1024; i += 8)
                AT(h + 1024 * row + i) = _mm256_max_ps(ZERO, AT(outputs + i));
        }
        forward(1, 32, 32, 32, 1, h, u, bias, kept ? kept + n * POOLED / 8 : NULL,
                y + n * POOLED, winner + n * POOLED);
    }
}

void backward_stem(int images, float *x, float *h, float *w, float *y, int *winner,
                   float *dy, float *dfirst, float *dw, float *dbias) {
    static float dh[HIDDEN] ALIGNED;
    for (long n = 0; n < images; n++, x += PADDED, h += HIDDEN) {
        backward_pooled(1, 32, 32, h, w, y + n * POOLED, winner + n * POOLED,
                        dy + n * POOLED, dh, dw, dbias);
        for (int row = 0; row < 32; row++) {
            read_patches(x + row * 34 * 3, inputs);
            for (int i = 1024 * row; i < 1024 * (row + 1); i += 8)
                AT(dh + i) = keep(AT(dh + i), AT(h + i) > ZERO);
            product(28, 32, 32, inputs, 1, 28, dh + 1024 * row, dfirst, 1);
        }
    }
}

void forward_third(int images, float *x, float *u, float *bias, float *y) {
    forward(images, 16, 32, 64, 0, x, u, bias, NULL, y, NULL);
}

void forward_fourth(int images, float *x, float *u, float *bias, unsigned char *kept,
                    float *y, int *winner) {
    forward(images, 16, 64, 64, 1, x, u, bias, kept, y, winner);
}

void backward_fourth(int images, float *x, float *w, float *y, int *winner, float *dy,
                     float *dx, float *dw, float *dbias) {
    backward_pooled(images, 16, 64, x, w, y, winner, dy, dx, dw, dbias);
}
