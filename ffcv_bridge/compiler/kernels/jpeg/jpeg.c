/* Decodes one rectangle of a JPEG, to the same pixels as a full decode. libjpeg-turbo does the work
 * where the seeking decoder declines it, and so gives every verdict of damage.
 */
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include <jpeglib.h>

/* After jpeglib.h: the message codes depend on the JPEG_LIB_VERSION that it defines. */
#include <jerror.h>

#include "jpeg.h"
#include "seeking.h"

#ifndef LIBJPEG_TURBO_VERSION
#error "libjpeg-turbo is required: plain libjpeg cannot decode part of an image"
#endif

enum {
    /* Chroma is interpolated from its neighbours, so columns at a crop's edge are wrong. */
    MARGIN = 4,
    ROWS_PER_CALL = 16,
    /* In bytes. libjpeg-turbo decodes a smaller file before our tables have paid off. */
    MIN_SCANNED_SIZE = 2048,
};

typedef struct {
    struct jpeg_error_mgr base;
    jmp_buf escape;
    char *message;
    bool in_pixels;
} Errors;

static void fail(j_common_ptr jpeg) {
    Errors *errors = (Errors *)jpeg->err;
    char text[JMSG_LENGTH_MAX];
    if (errors->base.msg_code == JWRN_EXTRANEOUS_DATA)
        snprintf(text, sizeof text,
                 "Corrupt JPEG data, or %d stray bytes, which `ffcv-bridge write` removes from "
                 "image files",
                 errors->base.msg_parm.i[0]);
    else
        errors->base.format_message(jpeg, text);
    snprintf(errors->message, MESSAGE_SIZE, "%.*s", MESSAGE_SIZE - 1, text);
    longjmp(errors->escape, 1);
}

/* libjpeg only warns of corrupt pixel data, and invents the rest. Header warnings are harmless, and
 * only leave a message.
 */
static void fail_on_damage(j_common_ptr jpeg, int level) {
    Errors *errors = (Errors *)jpeg->err;
    int code = errors->base.msg_code;
    bool is_in_header = !errors->in_pixels || code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && (!is_in_header || code == JWRN_JPEG_EOF)) fail(jpeg);
    if (level < 0) snprintf(errors->message, MESSAGE_SIZE, "the JPEG's header is irregular");
}

static void read_rows(j_decompress_ptr jpeg, uint8_t *out, int64_t stride, JDIMENSION stop) {
    JSAMPROW rows[ROWS_PER_CALL];
    while (jpeg->output_scanline < stop) {
        JDIMENSION count = stop - jpeg->output_scanline;
        if (count > ROWS_PER_CALL) count = ROWS_PER_CALL;
        for (JDIMENSION i = 0; i < count; i++) rows[i] = out + i * stride;
        out += stride * jpeg_read_scanlines(jpeg, rows, count);
    }
}

static void discard_rows(j_decompress_ptr jpeg, JDIMENSION stop) {
    JSAMPARRAY row =
        jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 3 * jpeg->image_width, 1);
    while (jpeg->output_scanline < stop) jpeg_read_scanlines(jpeg, row, 1);
}

/* libjpeg-turbo 3 decodes lossless JPEGs, but cannot crop or skip in them. */
static bool is_lossless(j_decompress_ptr jpeg) {
    return !jpeg->progressive_mode && jpeg->Ss > 0 && jpeg->Se == 0;
}

/* libjpeg smooths a progressive JPEG that lacks its last scans. A crop would change the result. */
static bool is_smoothed(j_decompress_ptr jpeg) {
    for (int c = 0; jpeg->progressive_mode && c < jpeg->num_components; c++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (jpeg->coef_bits[c][k]) return true;
    return false;
}

static void read_to_end(j_decompress_ptr jpeg) {
    if (jpeg->output_scanline < jpeg->output_height) {
        /* A skip to the very end would not decode the skipped rows, so read the last row. */
        if (!is_lossless(jpeg))
            jpeg_skip_scanlines(jpeg, jpeg->output_height - 1 - jpeg->output_scanline);
        discard_rows(jpeg, jpeg->output_height);
    }
    jpeg_finish_decompress(jpeg);
}

static int64_t decode_with_libjpeg(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                                   int64_t top, int64_t bottom, int64_t left, int64_t right,
                                   int64_t flags, uint8_t *out, char *message) {
    struct jpeg_decompress_struct jpeg = {0};
    Errors errors = {.message = message};
    jpeg.err = jpeg_std_error(&errors.base);
    errors.base.error_exit = fail;
    errors.base.emit_message = fail_on_damage;
    if (setjmp(errors.escape)) {
        jpeg_destroy_decompress(&jpeg);
        return -1;
    }
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, data, size);
    jpeg_read_header(&jpeg, TRUE);
    if (jpeg.image_height != height || jpeg.image_width != width) {
        snprintf(message, MESSAGE_SIZE, "the JPEG is %u x %u pixels, but its metadata says %d x %d",
                 jpeg.image_height, jpeg.image_width, (int)height, (int)width);
        longjmp(errors.escape, 1);
    }

    JDIMENSION first = left > MARGIN ? left - MARGIN : 0;
    JDIMENSION count = (right + MARGIN < width ? right + MARGIN : width) - first;
    if (top < bottom) {
        errors.in_pixels = true;
        jpeg.out_color_space = JCS_RGB;
        jpeg.dct_method = flags & FAST_DCT ? JDCT_IFAST : JDCT_ISLOW;
        jpeg_start_decompress(&jpeg);
        if (is_lossless(&jpeg) || is_smoothed(&jpeg)) {
            first = 0;
            discard_rows(&jpeg, top);
        } else {
            if (count < width) jpeg_crop_scanline(&jpeg, &first, &count);
            if (top > 0) jpeg_skip_scanlines(&jpeg, top);
        }
        read_rows(&jpeg, out, 3 * width, bottom);
        if (flags & VERIFY) read_to_end(&jpeg);
    }
    jpeg_destroy_decompress(&jpeg);
    return first;
}

int64_t decode(const uint8_t *data, int64_t size, int64_t height, int64_t width, int64_t top,
               int64_t bottom, int64_t left, int64_t right, int64_t flags, uint8_t *out,
               char *message, const uint8_t *table, int64_t table_size) {
    bool is_worth_seeking = top < bottom && (table_size > 0 || size >= MIN_SCANNED_SIZE);
    if (is_worth_seeking && !(flags & (FAST_DCT | LIBJPEG_ONLY))) {
        int64_t first = decode_seeking(data, size, height, width, top, bottom, left, right,
                                       find_vector_bits(), RGB, out, table, table_size);
        if (first >= 0) return first;
        if (table_size > 0) flags |= VERIFY;
    }
    return decode_with_libjpeg(data, size, height, width, top, bottom, left, right, flags, out,
                               message);
}
