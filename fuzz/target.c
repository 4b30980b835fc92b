/* The libFuzzer target for the seeking decoder.
 *
 * An input is a `Request`, then `table_size` bytes of a seek table, then a JPEG. Both are checked:
 * - If the JPEG gets a table, libjpeg-turbo must verify it, and every width of vector must give
 *   libjpeg-turbo's pixels for the requested crop without falling back.
 * - Decoding must be memory-safe with the input's table, and with a true table that is damaged.
 *
 * Every buffer is an allocation of its exact size, so that AddressSanitizer sees any overrun.
 */
#include <stdio.h>
#include <stdlib.h>

#include "header.h"
#include "integers.h"
#include "jpeg.h"
#include "seeking.h"

/* Larger images would only slow the search. */
enum { MAX_PIXELS = 1 << 18 };

typedef struct {
    uint16_t height, width, top, rows, left, columns, capacity, table_size, damaged_at, damage;
} Request;

typedef struct {
    const uint8_t *data;
    int64_t size, height, width, top, bottom, left, right;
} Crop;

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition), abort()

static uint8_t *copy(const uint8_t *bytes, int64_t size) {
    return memcpy(malloc(size), bytes, size);
}

/* Replaces the request's size by that of a frame header, so that mutations can resize the image. */
static void adopt_size(Crop *crop) {
    Header header;
    for (int64_t at = 0; at + 9 <= min(crop->size, 1024); at++) {
        const uint8_t *marker = crop->data + at;
        int height = load_be16(marker + 5), width = load_be16(marker + 7);
        if (marker[0] == 0xFF && marker[1] >> 1 == 0xC0 >> 1 &&
            read_header(crop->data, crop->size, height, width, &header))
            crop->height = height, crop->width = width;
    }
}

static uint8_t *allocate_rows(const Crop *crop) {
    return malloc(3 * crop->width * (crop->bottom - crop->top));
}

static int64_t seek(const Crop *c, int bits, uint8_t *out, const uint8_t *table, int64_t size) {
    return decode_seeking(c->data, c->size, c->height, c->width, c->top, c->bottom, c->left,
                          c->right, bits, out, table, size);
}

static void check_promise(const Crop *crop, const uint8_t *table, int64_t table_size) {
    char message[MESSAGE_SIZE];
    int64_t stride = 3 * crop->width;
    uint8_t *whole = malloc(stride * crop->height), *out = allocate_rows(crop);
    REQUIRE(decode(crop->data, crop->size, crop->height, crop->width, 0, crop->height, 0,
                   crop->width, VERIFY, whole, message, NULL, 0) == 0);
    for (int bits = 128; bits <= find_vector_bits(); bits *= 2) {
        memset(out, bits / 128, stride * (crop->bottom - crop->top));
        int64_t first = seek(crop, bits, out, table, table_size);
        REQUIRE(first >= 0 && first <= crop->left);
        for (int64_t y = crop->top; y < crop->bottom; y++) {
            const uint8_t *row = out + (y - crop->top) * stride + 3 * (crop->left - first);
            REQUIRE(
                !memcmp(row, whole + y * stride + 3 * crop->left, 3 * (crop->right - crop->left)));
        }
    }
    free(whole);
    free(out);
}

static void check_safety(const Crop *crop, const uint8_t *table, int64_t table_size) {
    uint8_t *out = allocate_rows(crop);
    for (int bits = 128; bits <= find_vector_bits(); bits *= 2)
        REQUIRE(seek(crop, bits, out, table, table_size) <= crop->left);
    free(out);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    Request request;
    if (size < sizeof request) return 0;
    memcpy(&request, input, sizeof request);
    input += sizeof request, size -= sizeof request;
    int64_t given_size = min(request.table_size, size);
    uint8_t *given = copy(input, given_size), *data = copy(input + given_size, size - given_size);
    Crop crop = {data, size - given_size, max(request.height, 1), max(request.width, 1)};
    adopt_size(&crop);
    crop.top = request.top % crop.height, crop.left = request.left % crop.width;
    crop.bottom = crop.height - request.rows % (crop.height - crop.top);
    crop.right = crop.width - request.columns % (crop.width - crop.left);

    uint8_t *room = malloc(request.capacity);
    int64_t found_size =
        find_seek_points(data, crop.size, crop.height, crop.width, room, request.capacity);
    REQUIRE(found_size >= 0 && found_size <= request.capacity);
    uint8_t *found = copy(room, found_size);
    if (crop.height * crop.width <= MAX_PIXELS) {
        if (found_size) {
            check_promise(&crop, found, found_size);
            found[request.damaged_at % found_size] ^= request.damage;
            check_safety(&crop, found, found_size);
        }
        /* The table records the JPEG's size. Most mutations would otherwise end at that check. */
        if (given_size >= 2) given[0] = crop.size, given[1] = crop.size >> 8;
        check_safety(&crop, given, given_size);
    }
    free(given);
    free(data);
    free(room);
    free(found);
    return 0;
}
