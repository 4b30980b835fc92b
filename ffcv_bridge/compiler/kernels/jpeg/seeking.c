/* Divides a crop's MCUs into runs that start at seek points, and keeps every stream busy with one.
 *
 * A run lies within one MCU row. Its stream decodes it in chunks that stay in the level 1 cache.
 */
#include "seeking.h"

#include <stdlib.h>

#include "dct.h"
#include "planes.h"
#include "scanning.h"

/* Bounds are checked once for each chunk, so a reader may overrun its bytes by this much. */
enum { SLACK = CHUNK_BLOCKS * MAX_BLOCK_BYTES + 64 };

typedef struct {
    int row, column, stop; /* The MCUs that are left. None are if the stream is idle. */
    int chunk;             /* How many of them are being decoded. */
    int until_restart;     /* In MCUs. */
    int16_t predictors[MAX_COMPONENTS];
    SeekPoint next;      /* The first point at or after the run's end. */
    int64_t offset, end; /* The bytes of the file that are still to be unstuffed. */
    uint8_t *bytes;      /* Unstuffed, up to the next restart marker. */
    int64_t byte_count;
} Run;

typedef struct {
    Streams streams;
    Planes planes;
    Run runs[STREAMS];
    const Header *header;
    const SeekTable *table;
    const uint8_t *data;
    int64_t size, longest_run; /* In bytes. */
    int first_column;          /* The last seek point at or before the crop. */
    int next_row, next_column; /* Where the next run starts. */
    int complete_rows;         /* The MCU rows above this one have been written. */
    uint8_t component_of[CHUNK_BLOCKS + 1];
} Decoder;

static void lay_out_chunk(Decoder *decoder) {
    const Header *header = decoder->header;
    Streams *streams = &decoder->streams;
    uint16_t places[64];
    UNROLLED for (int k = 0; k < 64; k++) places[k] = place_coefficient(k);
    for (int block = 0; block < CURSOR_COUNT / 64; block++)
        for (int k = 0; k < 64; k++) streams->places[64 * block + k] = 64 * block + places[k];

    for (int block = 1; block <= CHUNK_BLOCKS; block++) {
        int c = find_component(header, (block - 1) % header->blocks_per_mcu);
        decoder->component_of[block] = c;
        uint16_t *lookups = streams->lookups + 64 * block;
        uint16_t ac = streams->huffman.codebooks[header->components[c].ac].lookup;
        lookups[-1] = streams->huffman.codebooks[header->components[c].dc].lookup;
        for (int k = 0; k < 64; k++) lookups[k] = ac;
    }
    for (int cursor = LAST_CURSOR; cursor < CURSOR_COUNT; cursor++)
        streams->lookups[cursor] = STOP_LOOKUP;
    streams->lookups[IDLE_CURSOR] = IDLE_LOOKUP;
}

/* Returns the first point at or after an MCU. After the last point comes the end of the file. */
static SeekPoint find_point(const Decoder *decoder, int row, int column) {
    const SeekTable *table = decoder->table;
    int index = row * table->points_per_row + (column + table->spacing - 1) / table->spacing;
    if (index < decoder->header->mcu_rows * table->points_per_row)
        return read_seek_point(table, index);
    return (SeekPoint){.position = 8 * decoder->size};
}

INLINE int16_t *find_chunk(Decoder *decoder, int stream) {
    int blocks = decoder->runs[stream].chunk * decoder->header->blocks_per_mcu;
    return decoder->streams.coefficients[stream] + LAST_CURSOR + 1 - 64 * blocks;
}

static void start_chunk(Decoder *decoder, int stream) {
    Run *run = &decoder->runs[stream];
    int blocks_per_mcu = decoder->header->blocks_per_mcu;
    run->chunk =
        min(min(run->stop - run->column, run->until_restart), CHUNK_BLOCKS / blocks_per_mcu);
    int count = 64 * run->chunk * blocks_per_mcu;
    memset(find_chunk(decoder, stream), 0, count * sizeof(int16_t));
    decoder->streams.cursors[stream] = LAST_CURSOR - count;
}

static void load_bytes(Decoder *decoder, int stream, int first_bit) {
    Run *run = &decoder->runs[stream];
    run->byte_count =
        unstuff(decoder->data, decoder->size, &run->offset, run->end, run->bytes, NULL);
    memset(run->bytes + run->byte_count, 0, 16);
    decoder->streams.readers[stream] = start_reading(run->bytes, first_bit);
}

static bool start_run(Decoder *decoder, int stream) {
    const Header *header = decoder->header;
    Run *run = &decoder->runs[stream];
    Box mcus = decoder->planes.mcus;
    int row = decoder->next_row, column = decoder->next_column;
    int spacing = decoder->table->spacing;
    /* Runs get shorter towards the end of the crop, so that the streams finish together. */
    int remaining = (mcus.bottom - row) * (mcus.right - decoder->first_column) -
                    (column - decoder->first_column);
    int length = (remaining / STREAMS / spacing + 1) * spacing;
    run->row = row;
    run->column = column;
    run->stop = min(column + length, mcus.right);
    decoder->next_row += run->stop == mcus.right;
    decoder->next_column = run->stop == mcus.right ? decoder->first_column : run->stop;

    SeekPoint start = find_point(decoder, row, column);
    run->next = find_point(decoder, row, run->stop);
    run->offset = start.position / 8;
    run->end = divide_up(run->next.position, 8);
    if (run->end > decoder->size || run->end - run->offset > decoder->longest_run) return false;
    memcpy(run->predictors, start.predictors, sizeof run->predictors);
    int interval = header->restart_interval;
    run->until_restart = interval - (row * header->mcu_columns + column) % interval;
    load_bytes(decoder, stream, start.position % 8);
    start_chunk(decoder, stream);
    return true;
}

/* Writes the rows that have become complete, and gives the idle streams new runs. */
static bool schedule(Decoder *decoder) {
    int oldest = decoder->next_row;
    for (int i = 0; i < STREAMS; i++)
        if (decoder->runs[i].column < decoder->runs[i].stop)
            oldest = min(oldest, decoder->runs[i].row);
    while (decoder->complete_rows < oldest)
        write_pixels(&decoder->planes, ++decoder->complete_rows);

    int row_limit = min(decoder->planes.mcus.bottom, oldest - 1 + RING_ROWS);
    for (int i = 0; i < STREAMS && decoder->next_row < row_limit; i++)
        if (decoder->runs[i].column == decoder->runs[i].stop && !start_run(decoder, i))
            return false;
    return true;
}

/* A file stores each DC value less that of its component's previous block. */
INLINE void sum_dc_values(const Header *header, Run *run, int16_t *block) {
    int luma_blocks = count_luma_blocks(header);
    int16_t luma = run->predictors[0];
    for (int mcu = 0; mcu < run->chunk; mcu++) {
        for (int i = 0; i < luma_blocks; i++, block += 64) *block = luma += *block;
        for (int c = 1; c < header->component_count; c++, block += 64)
            *block = run->predictors[c] += *block;
    }
    run->predictors[0] = luma;
}

static bool finish_chunk(Decoder *decoder, int stream) {
    Run *run = &decoder->runs[stream];
    if (count_bits_since(&decoder->streams.readers[stream], run->bytes) > 8 * run->byte_count)
        return false;
    int16_t *blocks = find_chunk(decoder, stream);
    sum_dc_values(decoder->header, run, blocks);
    if (!add_mcus(&decoder->planes, run->row, run->column, run->chunk, blocks)) return false;
    run->column += run->chunk;
    run->until_restart -= run->chunk;
    if (run->column == run->stop) {
        /* A run that ends at a seek point must arrive at that point's predictors. */
        bool is_at_point =
            run->stop % decoder->table->spacing == 0 || run->stop == decoder->header->mcu_columns;
        if (is_at_point && run->until_restart && run->next.position != 8 * decoder->size &&
            memcmp(run->predictors, run->next.predictors, sizeof run->predictors))
            return false;
        decoder->streams.cursors[stream] = IDLE_CURSOR;
        return schedule(decoder);
    }
    if (!run->until_restart) {
        run->offset += 2; /* Unstuffing stopped at the marker. */
        run->until_restart = decoder->header->restart_interval;
        memset(run->predictors, 0, sizeof run->predictors);
        load_bytes(decoder, stream, 0);
    }
    start_chunk(decoder, stream);
    return true;
}

/* Decodes a symbol that is too long for the lookup tables. */
static bool decode_rare_symbol(Decoder *decoder, int stream) {
    Streams *streams = &decoder->streams;
    BitReader *reader = &streams->readers[stream];
    uint64_t cursor = streams->cursors[stream];
    Component component = decoder->header->components[decoder->component_of[(cursor + 1) / 64]];
    int code = cursor % 64 == 63 ? component.dc : component.ac;
    refill(reader);
    Entry entry = decode_slowly(&streams->huffman.codebooks[code], reader->bits);
    streams->cursors[stream] = cursor = (cursor + entry.advance) | entry.skip;
    streams->coefficients[stream][streams->places[cursor]] = take_value(&reader->bits, &entry);
    return entry.shift;
}

static bool decode_runs(Decoder *decoder, const Loops *loops) {
    bool is_valid = schedule(decoder);
    while (is_valid && decoder->complete_rows < decoder->planes.mcus.bottom) {
        int stream = loops->decode_symbols(&decoder->streams);
        uint64_t cursor = decoder->streams.cursors[stream];
        if (cursor < LAST_CURSOR)
            is_valid = decode_rare_symbol(decoder, stream);
        else
            is_valid = cursor == LAST_CURSOR && finish_chunk(decoder, stream);
    }
    return is_valid;
}

/* Returns the most bytes that the crop takes in any MCU row. */
static int64_t measure_longest_run(const Decoder *decoder) {
    Box mcus = decoder->planes.mcus;
    int64_t longest = 0;
    for (int row = mcus.top; row < mcus.bottom; row++) {
        SeekPoint start = find_point(decoder, row, decoder->first_column);
        SeekPoint end = find_point(decoder, row, mcus.right);
        longest = max(longest, divide_up(end.position, 8) - start.position / 8);
    }
    return min(longest, decoder->size);
}

const Loops *choose_loops(int64_t vector_bits) {
    if (vector_bits > find_vector_bits()) return NULL;
#if defined(__x86_64__)
    if (vector_bits == 512) return &LOOPS_512;
    if (vector_bits == 256) return &LOOPS_256;
#endif
#if defined(__x86_64__) || defined(__aarch64__)
    if (vector_bits == 128) return &LOOPS_128;
#endif
    return NULL;
}

int64_t find_vector_bits(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2"))
        return __builtin_cpu_supports("ssse3") ? 128 : 0;
    /* Processors older than VBMI2 lower their clock too much for 512 bits to pay. */
    return __builtin_cpu_supports("avx512vbmi2") ? 512 : 256;
#elif defined(__aarch64__)
    return 128;
#else
    return 0;
#endif
}

static bool decode_crop(Decoder *decoder, const Loops *loops, Box crop, Order order,
                        uint8_t *out) {
    if (!build_huffman(decoder->header, AC_LOOKUP_BITS, &decoder->streams.huffman)) return false;
    lay_out_chunk(decoder);
    if (!open_planes(decoder->header, loops, crop, order, out, &decoder->planes)) return false;
    Box mcus = decoder->planes.mcus;
    decoder->next_column = decoder->first_column = mcus.left - mcus.left % decoder->table->spacing;
    decoder->next_row = decoder->complete_rows = mcus.top;
    decoder->longest_run = measure_longest_run(decoder);

    /* A reader that passes the end of its bytes meets the next stream's, or else the slack. */
    int64_t run_size = decoder->longest_run + 16;
    uint8_t *bytes = malloc(STREAMS * run_size + SLACK);
    for (int i = 0; bytes && i < STREAMS; i++) {
        decoder->runs[i] = (Run){.bytes = bytes + i * run_size};
        decoder->streams.readers[i] = (BitReader){1, decoder->runs[i].bytes};
        decoder->streams.cursors[i] = IDLE_CURSOR;
    }
    bool is_valid = bytes && decode_runs(decoder, loops);
    free(bytes);
    free(decoder->planes.memory);
    return is_valid;
}

int64_t decode_seeking(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                       int64_t top, int64_t bottom, int64_t left, int64_t right,
                       int64_t vector_bits, int64_t order, uint8_t *out, const uint8_t *table,
                       int64_t table_size) {
    const Loops *loops = choose_loops(vector_bits);
    Header header;
    if (!loops || !read_header(data, size, height, width, &header)) return -1;
    if (top < 0 || top >= bottom || bottom > height || left < 0 || left >= right || right > width)
        return -1;
    SeekPoint *found = table_size ? NULL : list_seek_points(&header, data, size);
    SeekTable points = borrow_points(&header, found);
    if (!found && !open_seek_table(&header, size, table, table_size, &points)) return -1;

    /* The decoder is too large for the small stacks of some threads. */
    void *memory = malloc(sizeof(Decoder) + CACHE_LINE);
    bool is_valid = false;
    if (memory) {
        Decoder *decoder = align(memory);
        decoder->header = &header;
        decoder->table = &points;
        decoder->data = data;
        decoder->size = size;
        is_valid = decode_crop(decoder, loops, (Box){top, bottom, left, right}, order, out);
    }
    free(memory);
    free(found);
    return is_valid ? left & ~1 : -1;
}
