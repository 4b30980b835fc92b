/* The libFuzzer target for the PNG decoder. Each input is used in three ways:
 * - As a zlib stream. We must accept it if and only if zlib does, and give the same bytes.
 * - As a PNG file whose CRCs are then repaired. Decoding must be memory-safe.
 * - As a size, a format and rows. We must give the pixels of a plain reading of the standard.
 *
 * Every buffer is an allocation of its exact size, so that AddressSanitizer sees any overrun.
 */
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

#include "checksums.h"
#include "inflate.h"

/* More would only slow the search. */
enum { MAX_BYTES = 1 << 20 };

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition), abort()

static void store_be32(uint8_t *at, uint32_t value) {
    value = __builtin_bswap32(value);
    memcpy(at, &value, sizeof value);
}

static uint8_t *put_chunk(uint8_t *at, const char *name, const uint8_t *content, int64_t length) {
    store_be32(at, length);
    memcpy(at + 4, name, 4);
    memcpy(at + 8, content, length);
    store_be32(at + 8 + length, crc32(0, at + 4, length + 4));
    return at + 12 + length;
}

typedef struct {
    Sink sink;
    const uint8_t *expected;
    int64_t size, done;
} Comparison;

static int64_t compare(Sink *sink, const uint8_t *bytes, int64_t size) {
    Comparison *self = (Comparison *)sink;
    if (self->done + size > self->size) return -1;
    REQUIRE(!memcmp(bytes, self->expected + self->done, size));
    int64_t used = self->done + size == self->size ? size : size - size % sink->unit;
    self->done += used;
    return used;
}

static void check_stream(const uint8_t *input, int64_t size) {
    static uint8_t expected[MAX_BYTES];
    z_stream zlib = {.next_in = (uint8_t *)input, .avail_in = size};
    zlib.next_out = expected;
    zlib.avail_out = MAX_BYTES;
    REQUIRE(inflateInit(&zlib) == Z_OK);
    int status = inflate(&zlib, Z_FINISH);
    bool lacks_only_checksum = zlib.msg && !strcmp(zlib.msg, "incorrect data check");
    inflateEnd(&zlib);

    uint8_t *chunk = malloc(size + 12);
    put_chunk(chunk, "IDAT", input, size);
    Comparison result = {{compare, 1 + size, 0}, expected, zlib.total_out, 0};
    bool is_valid = inflate_data((DataReader){chunk, 0, size}, &result.sink, 0);
    REQUIRE(is_valid == (status == Z_STREAM_END && !zlib.avail_in));
    if (lacks_only_checksum) { /* A mutation hardly ever keeps the checksum right. */
        store_be32(chunk + 8 + zlib.total_in - 4, adler32(1, expected, zlib.total_out));
        result.done = 0;
        is_valid = inflate_data((DataReader){chunk, 0, zlib.total_in}, &result.sink, 0);
        REQUIRE(is_valid);
    }
    REQUIRE(!is_valid || result.done == result.size);
    free(chunk);
}

/* Returns the file with its `pixels` allocated, even if it is not valid. */
static PngFile decode(const uint8_t *content, int64_t size, int64_t options) {
    PngFile file = {.content = content, .size = size};
    read_headers(&file, 1, MAX_BYTES / 4);
    int64_t step = divide_up(file.channels * file.depth, 8);
    file.pixels = malloc(file.is_valid ? file.height * file.width * step : 1);
    decode_files(&file, 1, options);
    return file;
}

static void check_file(const uint8_t *input, int64_t size) {
    uint8_t *content = memcpy(malloc(size), input, size);
    for (int64_t at = 8; size - at >= 12 && load_be32(content + at) <= size - at - 12;) {
        int64_t length = load_be32(content + at);
        store_be32(content + at + 8 + length, crc32(0, content + at + 4, length + 4));
        at += length + 12;
    }
    free(decode(content, size, size % 4).pixels);
    free(content);
}

static int predict(int filter, int left, int above, int corner) {
    int to_left = abs(above - corner), to_above = abs(left - corner);
    int to_corner = abs(left + above - 2 * corner);
    int paeth = to_left <= min(to_above, to_corner) ? left : to_above <= to_corner ? above : corner;
    return (int[]){0, left, above, (left + above) / 2, paeth}[filter];
}

static void check_rows(const uint8_t *input, int64_t size) {
    if (size < 3) return;
    int step = 1 + input[0] % 4, width = 1 + input[1] % 70, row_size = width * step;
    int height = min((size - 2) / (row_size + 1), 50);
    if (!height) return;
    static uint8_t rows[50 * (70 * 4 + 1)], data[2 * sizeof rows], content[3 * sizeof rows];
    memcpy(rows, input + 2, height * (row_size + 1));
    for (int y = 0; y < height; y++) rows[y * (row_size + 1)] %= 5;
    uLongf data_size = sizeof data;
    REQUIRE(compress2(data, &data_size, rows, height * (row_size + 1), 0) == Z_OK);

    uint8_t header[13] = {[3] = width, [7] = height, [8] = 8};
    header[9] = (uint8_t[]){GREY, GREY_ALPHA, RGB, RGBA}[step - 1];
    memcpy(content, "\x89PNG\r\n\x1a\n", 8);
    uint8_t *end = put_chunk(content + 8, "IHDR", header, sizeof header);
    end = put_chunk(put_chunk(end, "IDAT", data, data_size), "IEND", data, 0);
    PngFile file = decode(content, end - content, MATCH_LIBPNG);
    REQUIRE(file.is_valid);
    for (int y = 0; y < height; y++) {
        const uint8_t *row = rows + y * (row_size + 1), *pixels = file.pixels + y * row_size;
        for (int x = 0; x < row_size; x++) {
            int left = x >= step ? pixels[x - step] : 0, above = y ? pixels[x - row_size] : 0;
            int corner = y && x >= step ? pixels[x - step - row_size] : 0;
            REQUIRE(pixels[x] == (uint8_t)(row[1 + x] + predict(row[0], left, above, corner)));
        }
    }
    free(file.pixels);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    REQUIRE(compute_crc(input, size) == crc32(0, input, size));
    check_stream(input, size);
    check_file(input, size);
    check_rows(input, size);
    return 0;
}
