#include "seek_table.h"

#include "integers.h"

enum { PREFIX_SIZE = 8, FIELD_COUNT = 1 + MAX_COMPONENTS };

static void lay_out(const Header *header, int spacing, SeekTable *table) {
    table->spacing = spacing;
    table->points_per_row = divide_up(header->mcu_columns, spacing);
    table->point_bits = 0;
    for (int i = 0; i < FIELD_COUNT; i++) table->point_bits += table->widths[i];
    int64_t bits = (int64_t)header->mcu_rows * table->points_per_row * table->point_bits;
    table->size = PREFIX_SIZE + divide_up(bits, 8);
}

static void choose_widths(const SeekPoint *points, int64_t count, SeekTable *table) {
    uint16_t used[MAX_COMPONENTS] = {0};
    for (int64_t i = 0; i < count; i++) {
        UNROLLED for (int c = 0; c < MAX_COMPONENTS; c++) {
            int value = points[i].predictors[c];
            used[c] |= 2 * value ^ -(value < 0);
        }
    }
    table->widths[0] = 32 - __builtin_clz(points[count - 1].position);
    for (int c = 0; c < MAX_COMPONENTS; c++)
        table->widths[1 + c] = used[c] ? 32 - __builtin_clz(used[c]) : 0;
}

typedef struct {
    uint8_t *at, *end;
    uint64_t bits; /* Those of the byte at `at`. */
    unsigned count;
} BitWriter;

INLINE void write_field(BitWriter *writer, int width, uint64_t value) {
    uint64_t bits = writer->bits | (value & ((1ull << width) - 1)) << writer->count;
    if (USUALLY(writer->end - writer->at >= 8))
        memcpy(writer->at, &bits, 8);
    else
        for (int i = 0; i < writer->end - writer->at; i++) writer->at[i] = bits >> 8 * i;
    unsigned count = writer->count + width;
    *writer = (BitWriter){writer->at + count / 8, writer->end, bits >> count / 8 * 8, count % 8};
}

/* Points less than 16 pixels apart would save too little to earn their space. */
static int find_least_spacing(const Header *header) { return 2 / header->components[0].columns; }

int64_t bound_seek_table(const Header *header) {
    SeekTable table = {.widths = {32, 16, 16, 16}};
    lay_out(header, find_least_spacing(header), &table);
    return table.size;
}

int64_t write_seek_table(const Header *header, int64_t file_size, const SeekPoint *points,
                         uint8_t *out, int64_t capacity) {
    SeekTable table;
    choose_widths(points, count_mcus(header), &table);
    lay_out(header, find_least_spacing(header), &table);
    while (table.size > capacity) {
        if (table.points_per_row == 1) return 0;
        lay_out(header, table.spacing + 1, &table);
    }

    BitWriter writer = {out, out + table.size};
    write_field(&writer, 16, file_size);
    write_field(&writer, 16, table.spacing);
    for (int i = 0; i < FIELD_COUNT; i++) write_field(&writer, 8, table.widths[i]);
    for (int row = 0; row < header->mcu_rows; row++, points += header->mcu_columns) {
        for (int column = 0; column < header->mcu_columns; column += table.spacing) {
            write_field(&writer, table.widths[0], points[column].position);
            UNROLLED for (int c = 0; c < MAX_COMPONENTS; c++)
                write_field(&writer, table.widths[1 + c], points[column].predictors[c]);
        }
    }
    return table.size;
}

bool open_seek_table(const Header *header, int64_t file_size, const uint8_t *bytes, int64_t size,
                     SeekTable *table) {
    if (size < PREFIX_SIZE) return false;
    uint32_t sizes = load_le32(bytes);
    if ((uint16_t)sizes != (uint16_t)file_size || sizes >> 16 == 0) return false;
    *table = (SeekTable){.bytes = bytes};
    memcpy(table->widths, bytes + 4, FIELD_COUNT);
    for (int i = 0; i < FIELD_COUNT; i++)
        if (table->widths[i] > (i ? 16 : 32)) return false;
    lay_out(header, sizes >> 16, table);
    return table->size == size;
}

INLINE uint32_t read_field(const SeekTable *table, int64_t *bit, int width) {
    /* The prefix makes every table long enough to load its last eight bytes at once. */
    int64_t at = min(*bit >> 3, table->size - 8);
    uint64_t word = load_le64(table->bytes + at) >> ((*bit - 8 * at) & 63);
    *bit += width;
    return word & ((1ull << width) - 1);
}

SeekPoint read_seek_point(const SeekTable *table, int64_t index) {
    if (table->unpacked) return table->unpacked[index];
    int64_t bit = 8 * PREFIX_SIZE + index * table->point_bits;
    SeekPoint point = {.position = read_field(table, &bit, table->widths[0])};
    for (int c = 0; c < MAX_COMPONENTS; c++) {
        int width = table->widths[1 + c];
        int sign = (1 << width) >> 1;
        point.predictors[c] = (int)(read_field(table, &bit, width) ^ sign) - sign;
    }
    return point;
}
