#include "header.h"

#include "integers.h"

enum {
    SOF0 = 0xC0,
    SOF1 = 0xC1,
    DHT = 0xC4,
    SOI = 0xD8,
    SOS = 0xDA,
    DQT = 0xDB,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP14 = 0xEE,
    APP15 = 0xEF,
    COM = 0xFE,
    TABLE_SLOTS = 4,
    MAX_SIDE = 65500, /* libjpeg's limit. */
    MAX_FILE_SIZE = 1 << 28,
};

/* What the segments before the scan have defined. A later definition replaces an earlier one. */
typedef struct {
    const uint8_t *frame, *quantizers[TABLE_SLOTS], *huffman[2][TABLE_SLOTS];
    int restart_interval;
    bool has_jfif;
    const uint8_t *adobe_transform;
} Segments;

static bool define_quantizers(Segments *segments, const uint8_t *at, int length) {
    while (length > 0) {
        int precision = at[0] >> 4, slot = at[0] & 15;
        int size = 1 + 64 * (precision + 1);
        if (precision > 1 || slot >= TABLE_SLOTS || size > length) return false;
        segments->quantizers[slot] = at;
        at += size;
        length -= size;
    }
    return true;
}

static bool define_huffman(Segments *segments, const uint8_t *at, int length) {
    while (length > 16) {
        int is_ac = at[0] >> 4, slot = at[0] & 15;
        int symbols = 0;
        for (int i = 1; i <= 16; i++) symbols += at[i];
        if (is_ac > 1 || slot >= TABLE_SLOTS || symbols > 256 || 17 + symbols > length)
            return false;
        segments->huffman[is_ac][slot] = at;
        at += 17 + symbols;
        length -= 17 + symbols;
    }
    return length == 0;
}

static bool read_segment(Segments *segments, int marker, const uint8_t *at, int length) {
    switch (marker) {
    case SOF0:
    case SOF1:
        if (segments->frame || length < 6 || length != 6 + 3 * at[5]) return false;
        segments->frame = at;
        return true;
    case DQT: return define_quantizers(segments, at, length);
    case DHT: return define_huffman(segments, at, length);
    case DRI:
        if (length != 2) return false;
        segments->restart_interval = load_be16(at);
        return true;
    case APP0:
        if (length < 14 || memcmp(at, "JFIF", 5)) return true;
        segments->has_jfif = true;
        return at[5] == 1; /* libjpeg warns of other major versions. */
    case APP14:
        if (length >= 12 && !memcmp(at, "Adobe", 5)) segments->adobe_transform = at + 11;
        return true;
    default: return marker == COM || (marker >= APP0 && marker <= APP15);
    }
}

/* JPEG does not record its colour space. This is libjpeg's order of evidence. */
static bool is_ycbcr(const Segments *segments) {
    int first = segments->frame[6], second = segments->frame[9], third = segments->frame[12];
    if (first == second || first == third || second == third) return false;
    if (segments->has_jfif) return true;
    if (segments->adobe_transform) return *segments->adobe_transform == 1;
    return !(first == 'R' && second == 'G' && third == 'B');
}

/* Returns a Huffman table's index in `header->codes`. Components often share a table. */
static int add_code(Header *header, const uint8_t *table) {
    for (int i = 0; i < header->code_count; i++)
        if (header->codes[i] == table) return i;
    header->codes[header->code_count] = table;
    return header->code_count++;
}

static bool read_component(const Segments *segments, const uint8_t *scan, int index,
                           Header *header) {
    const uint8_t *in_frame = segments->frame + 6 + 3 * index;
    const uint8_t *in_scan = scan + 1 + 2 * index;
    int columns = in_frame[1] >> 4, rows = in_frame[1] & 15;
    int quantizers = in_frame[2];
    int dc = in_scan[1] >> 4, ac = in_scan[1] & 15;
    if (in_frame[0] != in_scan[0] || (quantizers | dc | ac) >= TABLE_SLOTS) return false;
    if (columns < 1 || columns > 4 || rows < 1 || rows > 4) return false;
    /* The MCU of a lone component is one block, whatever its sampling factors say. */
    if (scan[0] == 1) columns = rows = 1;
    if (rows > columns || columns > (index == 0 ? 2 : 1)) return false;
    Component *component = &header->components[index];
    *component = (Component){columns, rows, segments->quantizers[quantizers]};
    component->dc = add_code(header, segments->huffman[0][dc]);
    component->ac = add_code(header, segments->huffman[1][ac]);
    return component->quantizers && header->codes[component->dc] && header->codes[component->ac];
}

static bool read_scan(const Segments *segments, const uint8_t *scan, int length, Header *header) {
    static const uint8_t ALL_COEFFICIENTS[] = {0, 63, 0};
    const uint8_t *frame = segments->frame;
    if (!frame || frame[0] != 8) return false;
    int count = frame[5];
    if (count != 1 && !(count == 3 && is_ycbcr(segments))) return false;
    if (length != 4 + 2 * count || scan[0] != count) return false;
    if (memcmp(scan + length - 3, ALL_COEFFICIENTS, 3)) return false;
    for (int i = 0; i < count; i++)
        if (!read_component(segments, scan, i, header)) return false;

    const Component *luma = &header->components[0];
    header->height = load_be16(frame + 1);
    header->width = load_be16(frame + 3);
    if (min(header->height, header->width) < 1 || max(header->height, header->width) > MAX_SIDE)
        return false;
    header->component_count = count;
    header->mcu_rows = divide_up(header->height, 8 * luma->rows);
    header->mcu_columns = divide_up(header->width, 8 * luma->columns);
    header->blocks_per_mcu = count_luma_blocks(header) + count - 1;
    header->restart_interval = segments->restart_interval;
    if (!header->restart_interval)
        header->restart_interval = header->mcu_rows * header->mcu_columns;
    return true;
}

bool parse_header(const uint8_t *data, int64_t size, Header *header) {
    if (size < 2 || size >= MAX_FILE_SIZE || data[0] != 0xFF || data[1] != SOI) return false;
    Segments segments = {0};
    for (int64_t at = 2; at + 4 <= size && data[at] == 0xFF;) {
        int marker = data[at + 1];
        int length = load_be16(data + at + 2) - 2;
        const uint8_t *content = data + at + 4;
        at += 4 + length;
        if (length < 0 || at > size) break;
        if (marker == SOS) {
            *header = (Header){.scan_offset = at};
            /* A block takes at least two bits, so a false size cannot cause a huge allocation. */
            return read_scan(&segments, content, length, header) &&
                   count_mcus(header) * header->blocks_per_mcu <= 4 * size;
        }
        if (!read_segment(&segments, marker, content, length)) break;
    }
    return false;
}

bool read_header(const uint8_t *data, int64_t size, int64_t height, int64_t width, Header *header) {
    return parse_header(data, size, header) && header->height == height && header->width == width;
}

void read_quantizers(const Component *component, uint16_t out[64]) {
    const uint8_t *values = component->quantizers + 1;
    bool is_wide = component->quantizers[0] >> 4;
    for (int k = 0; k < 64; k++) out[k] = is_wide ? load_be16(values + 2 * k) : values[k];
}
