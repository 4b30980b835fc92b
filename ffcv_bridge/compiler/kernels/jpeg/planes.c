#include "planes.h"

#include <stdlib.h>

#include "dct.h"

/* Room on both sides of each row, for replicated edges and for loads of whole vectors. */
enum { MARGIN = MAX_VECTOR_SIZE };

/* Returns the samples that pixels [*start, *stop) are interpolated from, at half the resolution. */
static void halve(int *start, int *stop, int size) {
    *start = max(*start - 1, 0) / 2;
    *stop = min(*stop / 2 + 1, size);
}

static void arrange_quantizers(const Component *component, int16_t *out) {
    uint16_t zigzag[64], arranged[64];
    read_quantizers(component, zigzag);
    UNROLLED for (int k = 0; k < 64; k++) arranged[place_coefficient(k)] = zigzag[k];
    for (int run = 0; run < 8; run++)
        for (int lane = 0; lane < MAX_VECTOR_SIZE / 16; lane++, out += 8)
            memcpy(out, arranged + 8 * run, 16);
}

static bool allocate_rings(Planes *planes) {
    const Header *header = planes->header;
    int64_t mcu_rows = min(RING_ROWS, planes->mcus.bottom - planes->mcus.top);
    int64_t starts[MAX_COMPONENTS + 1] = {MARGIN};
    for (int c = 0; c < header->component_count; c++) {
        int width = 8 * header->components[c].columns * (planes->mcus.right - planes->mcus.left);
        int64_t stride = planes->planes[c].stride = pad_row(width + MARGIN);
        starts[c + 1] = starts[c] + mcu_rows * 8 * header->components[c].rows * stride;
    }
    int64_t end = starts[header->component_count];
    planes->memory = malloc(CACHE_LINE + end + 2 * (planes->planes[0].stride + 2 * MARGIN));
    if (!planes->memory) return false;
    uint8_t *aligned = align(planes->memory);
    for (int c = 0; c < header->component_count; c++) planes->planes[c].ring = aligned + starts[c];
    planes->blend = (int16_t *)(aligned + end);
    return true;
}

bool open_planes(const Header *header, const Loops *loops, Box crop, Order order, uint8_t *out,
                 Planes *planes) {
    const Component *luma = &header->components[0];
    *planes = (Planes){.header = header, .loops = loops, .crop = crop, .out = out, .order = order};
    for (int c = 0; c < header->component_count; c++) {
        const Component *component = &header->components[c];
        Plane *plane = &planes->planes[c];
        plane->height = divide_up(header->height * component->rows, luma->rows);
        plane->width = divide_up(header->width * component->columns, luma->columns);
        Box box = crop;
        if (component->rows < luma->rows) halve(&box.top, &box.bottom, plane->height);
        if (component->columns < luma->columns) halve(&box.left, &box.right, plane->width);
        plane->blocks =
            (Box){box.top / 8, divide_up(box.bottom, 8), box.left / 8, divide_up(box.right, 8)};
        arrange_quantizers(component, plane->quantizers);
    }
    /* The last component has one block in each MCU, and reaches the furthest. */
    planes->mcus = planes->planes[header->component_count - 1].blocks;
    return allocate_rings(planes);
}

/* Returns the address of a sample. */
INLINE uint8_t *locate(const Planes *planes, int c, int y, int x) {
    const Component *component = &planes->header->components[c];
    int mcu_height = 8 * component->rows, mcu_width = 8 * component->columns;
    int64_t row = (y - planes->mcus.top * mcu_height) & (RING_ROWS * mcu_height - 1);
    return planes->planes[c].ring + row * planes->planes[c].stride +
           (x - planes->mcus.left * mcu_width);
}

/* Does the work of `add_mcus` for a component with `rows` x `columns` blocks in each MCU. */
INLINE bool add_blocks(const Planes *planes, int c, int rows, int columns, int row, int column,
                       int count, const int16_t *coefficients) {
    const Plane *plane = &planes->planes[c];
    Box needed = plane->blocks;
    int64_t mcu_size = 64 * planes->header->blocks_per_mcu;
    Block blocks[CHUNK_BLOCKS];
    int found = 0;
    unsigned left = max(needed.left, column * columns);
    unsigned right = min(needed.right, (column + count) * columns);
    for (int i = 0; i < rows; i++) {
        int y = row * rows + i;
        if (y < needed.top || y >= needed.bottom) continue;
        uint8_t *samples = locate(planes, c, 8 * y, 8 * left);
        for (unsigned x = left; x < right; x++, samples += 8) {
            int64_t at = (x / columns - column) * mcu_size + 64 * (i * columns + x % columns);
            blocks[found++] = (Block){coefficients + at, samples};
        }
    }
    return planes->loops->transform_blocks(blocks, found, plane->quantizers, plane->stride);
}

bool add_mcus(const Planes *planes, int row, int column, int count, const int16_t *coefficients) {
    bool fits = true;
    for (int c = 0; c < planes->header->component_count; c++) {
        const Component *component = &planes->header->components[c];
        if (component->columns == 1)
            fits &= add_blocks(planes, c, 1, 1, row, column, count, coefficients);
        else
            fits &= add_blocks(planes, c, component->rows, 2, row, column, count, coefficients);
        coefficients += 64 * component->rows * component->columns;
    }
    return fits;
}

/* Upsampling repeats the outermost samples of the image, and ignores the padding of its blocks. */
static void replicate_edges(const Planes *planes, int c, int mcu_row) {
    const Plane *plane = &planes->planes[c];
    for (int y = 8 * mcu_row; y < 8 * mcu_row + 8; y++) {
        if (planes->mcus.left == 0) {
            uint8_t *first = locate(planes, c, y, 0);
            first[-1] = first[0];
        }
        if (planes->mcus.right == planes->header->mcu_columns) {
            uint8_t *last = locate(planes, c, y, plane->width - 1);
            last[1] = last[0];
        }
    }
}

void write_pixels(Planes *planes, int mcu_row) {
    const Header *header = planes->header;
    const Plane *chroma = &planes->planes[header->component_count - 1];
    int rows = header->components[0].rows, columns = header->components[0].columns;
    int left = planes->crop.left & ~1;
    int stop = planes->crop.bottom;
    /* At 4:2:0, the last pixels of an MCU row wait for the chroma below them. */
    if (mcu_row < planes->mcus.bottom) stop = min(stop, 8 * rows * mcu_row - (rows - 1));

    RowSamples row = {
        .order = planes->order,
        .is_subsampled = columns == 2,
        .reach = chroma->width > 2, /* libjpeg only replicates the chroma of narrower images. */
        .rounding = {rows == 2 ? 8 : 4, rows == 2 ? 7 : 8},
        .blend = {planes->blend, planes->blend + planes->planes[0].stride / 2 + MARGIN},
    };
    for (int c = 1; c < header->component_count && row.is_subsampled; c++)
        replicate_edges(planes, c, mcu_row - 1);
    int64_t stride = count_channels(planes->order) * header->width;
    for (int y = planes->crop.top; y < stop; y++) {
        int near = y >> (rows - 1), far = near;
        if (rows == 2 && row.reach)
            far = y % 2 ? min(near + 1, chroma->height - 1) : max(near - 1, 0);
        row.luma = locate(planes, 0, y, left);
        for (int c = 1; c < header->component_count; c++) {
            row.near[c - 1] = locate(planes, c, near, left >> (columns - 1));
            row.far[c - 1] = locate(planes, c, far, left >> (columns - 1));
        }
        planes->loops->convert_row(&row, planes->crop.right - left, planes->out,
                                   (planes->crop.bottom - y) * stride);
        planes->out += stride;
        planes->crop.top++;
    }
}
