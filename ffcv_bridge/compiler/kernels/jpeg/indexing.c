/* Finds a JPEG's seek points, for decoding at once or for a seek table. */
#include <stdlib.h>

#include "jpeg.h"
#include "scanning.h"

enum { RST0 = 0xD0, EOI = 0xD9, MARKER_SIZE = 2 };

/* Fills in the scan's bytes and edges, and lists the offsets of the stuffed zeros, then the file's
 * size. Returns false unless the right marker ends each interval.
 */
static bool split_scan(const uint8_t *data, int64_t size, int64_t offset, Scan *scan,
                       uint32_t *zeros) {
    int64_t length = scan->edges[0] = 0;
    for (int64_t i = 0; i < scan->interval_count; i++, offset += MARKER_SIZE) {
        length += unstuff(data, size, &offset, size, scan->bytes + length, &zeros);
        int marker = i + 1 < scan->interval_count ? RST0 + i % 8 : EOI;
        if (offset + MARKER_SIZE > size || data[offset + 1] != marker) return false;
        scan->edges[i + 1] = length;
    }
    memset(scan->bytes + length, 0, SCAN_SLACK);
    *zeros = size;
    return true;
}

/* Returns the difference that starts a block, whose code is known to be valid. */
INLINE int read_dc(const Huffman *huffman, int code, const uint8_t *bytes, uint32_t start) {
    uint64_t bits = peek(bytes, start);
    const Entry *entry = look_up(huffman, huffman->codebooks[code].lookup, bits);
    if (USUALLY(entry->shift)) return take_value(&bits, entry);
    Entry rare = decode_slowly(&huffman->codebooks[code], bits);
    return take_value(&bits, &rare);
}

/* Returns false if a DC value needs more than 16 bits. */
static bool sum_predictors(const Header *header, const Huffman *huffman, const uint8_t *bytes,
                           const uint32_t *starts, int64_t count, SeekPoint *points) {
    int luma_blocks = count_luma_blocks(header);
    int64_t luma = 0, cb = 0, cr = 0;
    uint64_t used = 0;
    for (int64_t mcu = 0; mcu < count; mcu++) {
        points[mcu] = (SeekPoint){*starts, {luma, cb, cr}};
        for (int i = 0; i < luma_blocks; i++) {
            luma += read_dc(huffman, header->components[0].dc, bytes, *starts++);
            used |= luma - INT16_MIN;
        }
        if (header->component_count == 1) continue;
        cb += read_dc(huffman, header->components[1].dc, bytes, *starts++);
        cr += read_dc(huffman, header->components[2].dc, bytes, *starts++);
        used |= (cb - INT16_MIN) | (cr - INT16_MIN);
    }
    return used <= UINT16_MAX;
}

/* Turns positions in the scan into positions in the file, which count the bytes that it lacks. */
static void locate_in_file(const Header *header, const uint32_t *zeros, SeekPoint *points) {
    uint32_t offset = header->scan_offset;
    uint32_t until_restart = header->restart_interval;
    for (SeekPoint *point = points; point < points + count_mcus(header); point++) {
        for (; *zeros <= point->position / 8 + offset; zeros++) offset++;
        point->position += 8 * offset;
        if (--until_restart) continue;
        until_restart = header->restart_interval;
        offset += MARKER_SIZE;
    }
}

SeekPoint *list_seek_points(const Header *header, const uint8_t *data, int64_t size) {
    int64_t count = count_mcus(header);
    int64_t interval = header->restart_interval;
    Scan scan = {.interval_count = divide_up(count, interval),
                 .block_count = count * header->blocks_per_mcu};
    SeekPoint *points = malloc(count * sizeof *points);
    Huffman *huffman = malloc(sizeof *huffman);
    uint32_t *starts = malloc((scan.block_count + 1) * sizeof *starts);
    scan.edges = malloc((scan.interval_count + 1) * sizeof *scan.edges);
    scan.bytes = malloc(size + SCAN_SLACK);
    uint32_t *zeros = malloc((size / 2 + 1) * sizeof *zeros);
    bool is_valid = points && huffman && starts && scan.edges && scan.bytes && zeros &&
                    build_huffman(header, 1, huffman) && /* No AC value is read. */
                    split_scan(data, size, header->scan_offset, &scan, zeros) &&
                    find_blocks(header, huffman, &scan, starts);
    for (int64_t mcu = 0; is_valid && mcu < count; mcu += interval)
        is_valid =
            sum_predictors(header, huffman, scan.bytes, starts + mcu * header->blocks_per_mcu,
                           min(interval, count - mcu), points + mcu);
    if (is_valid) locate_in_file(header, zeros, points);
    free(zeros);
    free(scan.bytes);
    free(scan.edges);
    free(starts);
    free(huffman);
    if (is_valid) return points;
    free(points);
    return NULL;
}

int64_t find_seek_points(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                         uint8_t *table, int64_t capacity) {
    Header header;
    if (!read_header(data, size, height, width, &header)) return 0;
    SeekPoint *points = list_seek_points(&header, data, size);
    int64_t table_size = points ? write_seek_table(&header, size, points, table, capacity) : 0;
    free(points);
    return table_size;
}
