/* Turns a file's rows into pixels, as they are inflated. */
#include <stdlib.h>

#include "filters.h"
#include "inflate.h"

typedef struct {
    Sink sink;
    const PngFile *file;
    Strip strip;
    bool swaps;
    int64_t rows_done;
} Decoder;

INLINE void unpack_bits(uint8_t *restrict out, const uint8_t *restrict row, int64_t width,
                        int depth, bool is_grey) {
    const int per_byte = 8 / depth;
    const int largest = (1 << depth) - 1;
    const uint8_t scale = is_grey && depth > 1 ? 255 / largest : 1;
    int64_t whole = width / per_byte;
    for (int64_t x = 0; x < whole; x++) {
        UNROLLED for (int i = 0; i < per_byte; i++)
            out[x * per_byte + i] = (row[x] >> (8 - depth * (i + 1)) & largest) * scale;
    }
    for (int i = 0; i < width % per_byte; i++)
        out[whole * per_byte + i] = (row[whole] >> (8 - depth * (i + 1)) & largest) * scale;
}

/* Exchanges the first byte of each pixel with its byte number `other`. */
INLINE void swap_bytes(uint8_t *restrict out, const uint8_t *restrict row, int64_t width, int step,
                       int other) {
    for (int64_t x = 0; x < width * step; x += step) {
        UNROLLED for (int i = 0; i < step; i++)
            out[x + i] = row[x + (i == 0 || i == other ? other - i : i)];
    }
}

ALSO_FOR("avx2") static void write_row(const Decoder *self, uint8_t *out, const uint8_t *row) {
    const PngFile *file = self->file;
    bool is_grey = file->colour_type == GREY;
    if (file->depth == 1) unpack_bits(out, row, file->width, 1, is_grey);
    else if (file->depth == 2) unpack_bits(out, row, file->width, 2, is_grey);
    else if (file->depth == 4) unpack_bits(out, row, file->width, 4, is_grey);
    else if (file->depth == 16) swap_bytes(out, row, file->width, 2, 1);
    else if (self->swaps && file->channels == 3) swap_bytes(out, row, file->width, 3, 2);
    else if (self->swaps && file->channels == 4) swap_bytes(out, row, file->width, 4, 2);
    else memcpy(out, row, self->strip.row_size);
}

static int64_t consume_rows(Sink *sink, const uint8_t *bytes, int64_t size) {
    Decoder *self = (Decoder *)sink;
    const PngFile *file = self->file;
    const Strip *strip = &self->strip;
    int64_t stride = strip->row_size + 1;
    if (size > (file->height - self->rows_done) * stride) return -1;
    for (int64_t used = 0;;) {
        int count = min(STRIP_ROWS, file->height - self->rows_done);
        if (!count || size - used < count * stride) return used;
        if (!undo_filters(strip, bytes + used, count)) return -1;
        for (int y = 0; y < count; y++) {
            uint8_t *out = file->pixels + self->rows_done++ * file->width * strip->step;
            write_row(self, out, strip->rows + y * strip->pitch);
        }
        used += count * stride;
    }
}

static bool decode_file(const PngFile *file, int64_t options) {
    if (options & MATCH_LIBPNG && !check_data_crcs(file)) return false;
    int64_t row_size = count_row_bytes(file);
    int64_t unit = STRIP_ROWS * (row_size + 1);
    int64_t pitch = pad_row(row_size + 2 * MARGIN);
    uint8_t *memory = malloc(STRIP_ROWS * pitch);
    if (!memory) return false;
    memset(memory + (STRIP_ROWS - 1) * pitch, 0, pitch);
    Decoder decoder = {
        .sink = {consume_rows, unit, unit + MARGIN},
        .file = file,
        .strip = {row_size, divide_up(file->channels * file->depth, 8), memory + MARGIN, pitch},
        .swaps = options & SWAP_RED_AND_BLUE,
    };
    /* Pillow ignores the declared window. libpng may fail on a match that reaches beyond it. */
    int64_t min_window = options & MATCH_LIBPNG ? file->height * (row_size + 1) : 0;
    bool is_valid = inflate_data(open_data(file), &decoder.sink, min_window);
    free(memory);
    return is_valid && decoder.rows_done == file->height;
}

void decode_files(PngFile *files, int64_t count, int64_t options) {
    for (PngFile *file = files; file < files + count; file++)
        file->is_valid = file->is_valid && decode_file(file, options);
}
