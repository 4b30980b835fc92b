/* The libFuzzer target for the scanner and the seeking decoder.
 *
 * An input is a `Request`, then `table_size` bytes of a seek table, then a JPEG. Both are checked:
 * - If the JPEG gets a table, libjpeg-turbo must verify it. With the table and without, every width
 *   of vector must give libjpeg-turbo's pixels for the requested crop, or decline it for overflow.
 * - With no table, `decode` must give libjpeg-turbo's verdict on any JPEG.
 * - Decoding must be memory-safe with the input's table, and with a true table that is damaged.
 *
 * Every buffer is an allocation of its exact size, so that AddressSanitizer sees any overrun.
 */
#include <stdio.h>
#include <stdlib.h>

#include "dct.h"
#include "header.h"
#include "integers.h"
#include "jpeg.h"
#include "seeking.h"

/* After header.h, as it defines MAX_COMPONENTS as a macro. */
#include <jpeglib.h>

/* Larger images would only slow the search. */
enum { MAX_PIXELS = 1 << 18 };

typedef struct {
    uint16_t height, width, top, rows, left, columns, capacity, table_size, damaged_at, damage;
} Request;

typedef struct {
    const uint8_t *data;
    int64_t size, height, width, top, bottom, left, right;
    Order order;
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
    return malloc(count_channels(crop->order) * crop->width * (crop->bottom - crop->top));
}

static int64_t seek(const Crop *c, int bits, uint8_t *out, const uint8_t *table, int64_t size) {
    return decode_seeking(c->data, c->size, c->height, c->width, c->top, c->bottom, c->left,
                          c->right, bits, c->order, out, table, size);
}

/* Returns the whole image as RGB, or NULL if it is damaged. */
static uint8_t *decode_whole(const Crop *crop, int flags) {
    char message[MESSAGE_SIZE];
    uint8_t *whole = malloc(3 * crop->width * crop->height);
    if (decode(crop->data, crop->size, crop->height, crop->width, 0, crop->height, 0, crop->width,
               VERIFY | flags, whole, message, NULL, 0) == 0)
        return whole;
    free(whole);
    return NULL;
}

static bool has_pixels(const Crop *crop, const uint8_t *out, int64_t first, const uint8_t *whole) {
    int64_t channels = count_channels(crop->order), red = crop->order == BGR ? 2 : 0;
    int difference = 0;
    for (int64_t y = crop->top; y < crop->bottom; y++, out += channels * crop->width) {
        for (int64_t x = crop->left; x < crop->right; x++) {
            const uint8_t *pixel = out + channels * (x - first);
            const uint8_t *rgb = whole + 3 * (y * crop->width + x);
            difference |= (pixel[red] ^ rgb[0]) | (pixel[1] ^ rgb[1]) | (pixel[2 - red] ^ rgb[2]);
            difference |= (uint8_t)~pixel[channels - 1] * (channels - 3);
        }
    }
    return !difference;
}

/* Whether libjpeg-turbo reads any block whose dequantized magnitudes could reach COLUMN_LIMIT. */
static bool may_overflow(const Crop *crop) {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jpeg.err = jpeg_std_error(&errors);
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, crop->data, crop->size);
    jpeg_read_header(&jpeg, TRUE);
    jvirt_barray_ptr *arrays = jpeg_read_coefficients(&jpeg);
    int64_t largest = 0;
    for (int c = 0; c < jpeg.num_components; c++) {
        const jpeg_component_info *component = &jpeg.comp_info[c];
        for (JDIMENSION y = 0; y < component->height_in_blocks; y++) {
            JBLOCKROW row = *jpeg.mem->access_virt_barray((void *)&jpeg, arrays[c], y, 1, FALSE);
            for (JDIMENSION x = 0; x < component->width_in_blocks; x++) {
                int64_t sum = 0;
                for (int k = 0; k < 64; k++)
                    sum += llabs(row[x][k]) * component->quant_table->quantval[k];
                largest = max(largest, sum);
            }
        }
    }
    jpeg_destroy_decompress(&jpeg);
    return (largest * BASIS[0][1] >> COLUMN_SHIFT) + 1 >= COLUMN_LIMIT;
}

static void check_promise(const Crop *crop, const uint8_t *whole, const uint8_t *table,
                          int64_t table_size) {
    uint8_t *out = allocate_rows(crop);
    for (int bits = 128; bits <= find_vector_bits(); bits *= 2) {
        for (int has_table = 0; has_table < 2; has_table++) {
            memset(out, bits / 128 + has_table, 3 * crop->width * (crop->bottom - crop->top));
            int64_t first = seek(crop, bits, out, table, has_table * table_size);
            if (first < 0) {
                REQUIRE(may_overflow(crop));
                free(out);
                return;
            }
            REQUIRE(first <= crop->left && has_pixels(crop, out, first, whole));
        }
    }
    free(out);
}

static void check_verdict(const Crop *crop, const uint8_t *whole) {
    uint8_t *ours = decode_whole(crop, 0);
    REQUIRE(!ours == !whole);
    REQUIRE(!ours || !memcmp(ours, whole, 3 * crop->width * crop->height));
    free(ours);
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
    crop.order = request.damage % 3;
    crop.top = request.top % crop.height, crop.left = request.left % crop.width;
    crop.bottom = crop.height - request.rows % (crop.height - crop.top);
    crop.right = crop.width - request.columns % (crop.width - crop.left);

    uint8_t *room = malloc(request.capacity);
    int64_t found_size =
        find_seek_points(data, crop.size, crop.height, crop.width, room, request.capacity);
    REQUIRE(found_size >= 0 && found_size <= request.capacity);
    uint8_t *found = copy(room, found_size);
    if (crop.height * crop.width <= MAX_PIXELS) {
        Header header;
        bool is_ours = read_header(data, crop.size, crop.height, crop.width, &header);
        uint8_t *whole = is_ours ? decode_whole(&crop, LIBJPEG_ONLY) : NULL;
        if (is_ours) check_verdict(&crop, whole);
        if (found_size) {
            REQUIRE(whole);
            check_promise(&crop, whole, found, found_size);
            found[request.damaged_at % found_size] ^= request.damage;
            check_safety(&crop, found, found_size);
        }
        free(whole);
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
