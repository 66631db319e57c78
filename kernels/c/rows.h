/* Reads a float matrix of any layout a row at a time, so that each loop is written once. */

/* A few cache lines of each column. */
#define TILE_ROWS 64

typedef struct {
    const char *data;
    ptrdiff_t count, width, down, across;
    float *tile;
} Rows;

/* Declares `name` for the argument `matrix:f4[rw]~`. */
#define ROWS(name, at)                                                                         \
    Rows name = {DATA(at), SIZE('r'), SIZE('w'), call->arguments[at].strides[0],               \
                 call->arguments[at].strides[1], NULL};                                        \
    if (name.across != sizeof(float)) {                                                        \
        SCRATCH(float, tile, TILE_ROWS * name.width);                                          \
        name.tile = tile;                                                                      \
    }

INLINE void transpose_four(const char *columns, ptrdiff_t across, float *out, ptrdiff_t width) {
    const Four a = *(const Four *)columns, b = *(const Four *)(columns + across);
    const Four c = *(const Four *)(columns + 2 * across), d = *(const Four *)(columns + 3 * across);
    const Four ab = PICK(a, b, 0, 4, 1, 5), later_ab = PICK(a, b, 2, 6, 3, 7);
    const Four cd = PICK(c, d, 0, 4, 1, 5), later_cd = PICK(c, d, 2, 6, 3, 7);
    *(Four *)out = PICK(ab, cd, 0, 1, 4, 5);
    *(Four *)(out + width) = PICK(ab, cd, 2, 3, 6, 7);
    *(Four *)(out + 2 * width) = PICK(later_ab, later_cd, 0, 1, 4, 5);
    *(Four *)(out + 3 * width) = PICK(later_ab, later_cd, 2, 3, 6, 7);
}

static void fill_tile(const Rows *rows, ptrdiff_t first) {
    const ptrdiff_t count = least(TILE_ROWS, rows->count - first), width = rows->width;
    const ptrdiff_t down = rows->down, across = rows->across;
    const char *start = rows->data + first * down;
    float *tile = rows->tile;
    ptrdiff_t at = 0;
    if (down == sizeof(float) && count == TILE_ROWS)
        for (; at + 4 <= width; at += 4)
            for (ptrdiff_t row = 0; row < TILE_ROWS; row += 4)
                transpose_four(start + at * across + row * down, across, tile + row * width + at,
                               width);
    for (; at < width; at++)
        for (ptrdiff_t row = 0; row < count; row++)
            tile[row * width + at] = *(const loose_float *)(start + at * across + row * down);
}

/* Asks for the memory a page past some floats, since processors do not look across pages. */
INLINE void fetch_ahead(const void *values, ptrdiff_t count) {
    for (ptrdiff_t at = 0; at < count * 4; at += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)values + 4096 + (uintptr_t)at));
}

/* Rows must be asked for in order. */
INLINE const loose_float *row_of(const Rows *rows, ptrdiff_t row) {
    if (!rows->tile) {
        fetch_ahead(rows->data + row * rows->down, rows->width);
        return (const loose_float *)(rows->data + row * rows->down);
    }
    if (row % TILE_ROWS == 0) fill_tile(rows, row);
    return rows->tile + row % TILE_ROWS * rows->width;
}
