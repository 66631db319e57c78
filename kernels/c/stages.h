/* A product of small rotations, as in stages.py. */

#define MOST_STAGE_SIZE 64

/* Multiplies the `size` values that lie `stride` apart by one matrix, in place. */
INLINE void rotate_group(Lanes *values, const float *restrict matrix, ptrdiff_t size,
                         ptrdiff_t stride) {
    Lanes given[MOST_STAGE_SIZE];
    for (ptrdiff_t at = 0; at < size; at++) given[at] = values[at * stride];
    for (ptrdiff_t first = 0; first < size; first += 4) {
        const float *rows[4];
        Lanes sums[4];
        for (int k = 0; k < 4; k++) {
            rows[k] = matrix + least(first + k, size - 1) * size;
            sums[k] = rows[k][0] * given[0];
        }
        for (ptrdiff_t at = 1; at < size; at++)
            for (int k = 0; k < 4; k++) sums[k] += rows[k][at] * given[at];
        for (int k = 0; k < 4; k++) values[least(first + k, size - 1) * stride] = sums[k];
    }
}

typedef struct {
    const int64_t *shapes;
    const float *matrices;
    const int32_t *places;
    ptrdiff_t count, width;
} Stages;

/* A row has `w` values, and its `n` components lie at `places` once it is rotated. */
#define STAGE_ARGUMENTS " shapes:i8[st] matrices:f4[v] places:i4[n] "
#define STAGES(name, at)                                                              \
    const Stages name = {DATA(at), DATA(at + 1), DATA(at + 2), SIZE('s'), SIZE('w')}; \
    SCRATCH(uint8_t, is_taken, name.width);                                           \
    REQUIRE(SIZE('t') == 2 && are_stages(&name, SIZE('v'), SIZE('n'), is_taken))

static int are_stages(const Stages *stages, int64_t entries, ptrdiff_t components,
                      uint8_t *is_taken) {
    for (ptrdiff_t at = 0; at < components; at++) {
        const int32_t place = stages->places[at];
        if (place < 0 || place >= stages->width || is_taken[place]++) return 0;
    }
    for (ptrdiff_t at = 0; at < stages->count; at++) {
        const int64_t size = stages->shapes[2 * at], stride = stages->shapes[2 * at + 1];
        if (size < 1 || size > MOST_STAGE_SIZE || stride < 1 || stride > stages->width) return 0;
        if (stages->width % (size * stride)) return 0;
        entries -= size * stages->width;
    }
    return !entries;
}

static void rotate_in_stages(const Stages *stages, Lanes *values) {
    const float *matrix = stages->matrices;
    for (ptrdiff_t stage = 0; stage < stages->count; stage++) {
        const ptrdiff_t size = stages->shapes[2 * stage], stride = stages->shapes[2 * stage + 1];
        for (ptrdiff_t start = 0; start < stages->width; start += size * stride)
            for (ptrdiff_t at = start; at < start + stride; at++, matrix += size * size)
                rotate_group(values + at, matrix, size, stride);
    }
}
