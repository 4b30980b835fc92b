/* A chunk is the length of its content, its name, its content, and a CRC of name and content. */
#pragma once

#include "platform.h"
#include "png.h"

/* A position in a valid file's zlib stream, which may be split among consecutive chunks. */
typedef struct {
    const uint8_t *chunk;
    int64_t offset; /* In that chunk's content. */
    int64_t remaining;
} DataReader;

DataReader open_data(const PngFile *file);

/* Copies the next bytes, and returns their number. It is below `capacity` only at the end. */
int64_t read_data(DataReader *reader, uint8_t *out, int64_t capacity);

/* Pillow ignores the CRCs of the image data, as the zlib stream has its own checksum. */
bool check_data_crcs(const PngFile *file);

INLINE int64_t count_row_bytes(const PngFile *file) {
    return divide_up(file->width * file->channels * file->depth, 8);
}
