/* Reads a file's chunks. It accepts only files that Pillow is certain to read alike. */
#include "chunks.h"

#include "checksums.h"

enum {
    SIGNATURE_SIZE = 8,
    FRAMING = 12,
    MAX_SIDE = 1000000,           /* libpng's limit. It also bounds our buffers. */
    MAX_INFLATION = 1032,         /* Deflate's highest ratio. A file cannot claim more memory. */
    MAX_METADATA_BYTES = 1 << 20, /* Pillow has a limit on text, far above this. */
    MAX_LIBPNG_CHUNKS = 500,      /* Of metadata. libpng warns at about twice as many. */
    MAX_OPENCV_CHUNK_SIZE = 8000000 - FRAMING,
};

typedef struct {
    const uint8_t *name, *content;
    int64_t length;
} Chunk;

typedef struct {
    int64_t bytes, count;
    unsigned seen; /* A bit for each of `KNOWN_CHUNKS`. */
} Metadata;

static Chunk view_chunk(const uint8_t *at) { return (Chunk){at + 4, at + 8, load_be32(at)}; }

static bool is_named(Chunk chunk, const char *name) { return !memcmp(chunk.name, name, 4); }

static bool has_right_crc(Chunk chunk) {
    return compute_crc(chunk.name, chunk.length + 4) == load_be32(chunk.content + chunk.length);
}

/* Accepts no interlacing, and 16 bits only for grey: Pillow reduces deeper colour. */
static bool read_dimensions(PngFile *file, Chunk chunk, int64_t max_pixels) {
    static const uint8_t CHANNELS[] = {
        [GREY] = 1, [RGB] = 3, [INDEXED] = 1, [GREY_ALPHA] = 2, [RGBA] = 4};
    if (chunk.length != 13 || memcmp(chunk.content + 10, "\0\0\0", 3)) return false;
    file->width = load_be32(chunk.content);
    file->height = load_be32(chunk.content + 4);
    file->depth = chunk.content[8];
    file->colour_type = chunk.content[9];
    if (min(file->width, file->height) < 1 || max(file->width, file->height) > MAX_SIDE ||
        file->width * file->height > max_pixels || file->colour_type > RGBA)
        return false;
    file->channels = CHANNELS[file->colour_type];
    if (file->depth == 1 || file->depth == 2 || file->depth == 4) return file->channels == 1;
    return file->depth == 16 ? file->colour_type == GREY : file->depth == 8 && file->channels;
}

static bool read_palette(PngFile *file, Chunk chunk) {
    if (file->palette_size || file->data_offset) return false;
    file->palette_offset = chunk.content - file->content;
    file->palette_size = chunk.length;
    if (file->colour_type != INDEXED || chunk.length > 3 << file->depth)
        file->findings |= MAY_TROUBLE_LIBPNG;
    return chunk.length > 0 && chunk.length <= 768 && chunk.length % 3 == 0;
}

static bool is_srgb_gamma(const uint8_t *content) { return load_be32(content) == 45455; }

static bool is_srgb_gamut(const uint8_t *content) {
    static const uint32_t POINTS[] = {31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000};
    for (int i = 0; i < 8; i++)
        if (load_be32(content + 4 * i) != POINTS[i]) return false;
    return true;
}

static bool is_rendering_intent(const uint8_t *content) { return content[0] < 4; }

static bool is_resolution(const uint8_t *content) { return content[8] < 2; }

static bool is_time(const uint8_t *content) {
    return content[2] >= 1 && content[2] <= 12 && content[3] >= 1 && content[3] <= 31 &&
           content[4] < 24 && content[5] < 60 && content[6] <= 60;
}

static const struct {
    const char *name;
    int64_t length;
    bool (*suits_libpng)(const uint8_t *content);
    bool may_follow_palette;
} KNOWN_CHUNKS[] = {
    {"gAMA", 4, is_srgb_gamma, false},
    {"cHRM", 32, is_srgb_gamut, false},
    {"sRGB", 1, is_rendering_intent, false},
    {"pHYs", 9, is_resolution, true},
    {"tIME", 7, is_time, true},
};

/* Pillow mixes keywords with its own settings, which are words in lower case. */
static int64_t judge_text(Chunk chunk) {
    bool is_capitalised = chunk.length && chunk.content[0] >= 'A' && chunk.content[0] <= 'Z';
    bool is_date = chunk.length >= 5 && !memcmp(chunk.content, "date:", 5); /* ImageMagick's. */
    if (!is_capitalised && !is_date) return HAS_UNKNOWN_METADATA | MAY_TROUBLE_LIBPNG;
    return memchr(chunk.content, 0, min(chunk.length, 80)) ? 0 : MAY_TROUBLE_LIBPNG;
}

/* Returns the findings that a chunk adds to HAS_METADATA. */
static int64_t judge_metadata(const PngFile *file, Chunk chunk, Metadata *metadata) {
    if (is_named(chunk, "tEXt")) return judge_text(chunk);
    for (size_t i = 0; i < sizeof KNOWN_CHUNKS / sizeof *KNOWN_CHUNKS; i++) {
        if (!is_named(chunk, KNOWN_CHUNKS[i].name) || chunk.length != KNOWN_CHUNKS[i].length)
            continue;
        bool is_repeated = metadata->seen >> i & 1;
        bool is_in_place = !file->palette_size || KNOWN_CHUNKS[i].may_follow_palette;
        metadata->seen |= 1u << i;
        if (is_repeated || !is_in_place) return MAY_TROUBLE_LIBPNG;
        return KNOWN_CHUNKS[i].suits_libpng(chunk.content) ? 0 : MAY_TROUBLE_LIBPNG;
    }
    bool suits_pillow = is_named(chunk, "bKGD") || is_named(chunk, "sBIT");
    if (is_named(chunk, "tRNS")) {
        int64_t colour_size = file->colour_type == RGB ? 6 : 2;
        suits_pillow = file->colour_type == INDEXED || chunk.length == colour_size;
    }
    return suits_pillow ? MAY_TROUBLE_LIBPNG : HAS_UNKNOWN_METADATA | MAY_TROUBLE_LIBPNG;
}

static bool read_metadata(PngFile *file, Chunk chunk, Metadata *metadata) {
    metadata->bytes += chunk.length;
    if (metadata->bytes > MAX_METADATA_BYTES || is_named(chunk, "acTL") ||
        is_named(chunk, "fcTL") || is_named(chunk, "fdAT"))
        return false;
    int64_t findings = judge_metadata(file, chunk, metadata);
    file->findings |= HAS_METADATA | findings;
    if (++metadata->count > MAX_LIBPNG_CHUNKS) file->findings |= MAY_TROUBLE_LIBPNG;
    if (!file->data_offset) return true;
    file->findings |= HAS_LATE_METADATA | MAY_TROUBLE_LIBPNG;
    return !(findings & HAS_UNKNOWN_METADATA);
}

static bool is_complete(const PngFile *file) {
    return file->height * (count_row_bytes(file) + 1) <= MAX_INFLATION * file->data_size &&
           (file->palette_size || file->colour_type != INDEXED);
}

static bool read_chunks(PngFile *file, int64_t max_pixels) {
    if (file->size < SIGNATURE_SIZE || memcmp(file->content, "\x89PNG\r\n\x1a\n", SIGNATURE_SIZE))
        return false;
    Metadata metadata = {0};
    int64_t data_end = 0;
    for (int64_t at = SIGNATURE_SIZE; file->size - at >= FRAMING;) {
        Chunk chunk = view_chunk(file->content + at);
        int64_t end = at + FRAMING + chunk.length;
        if (end > file->size || is_named(chunk, "IHDR") != (at == SIGNATURE_SIZE)) return false;
        if (is_named(chunk, "IDAT")) {
            if (!file->data_offset) file->data_offset = at;
            else if (at != data_end) return false;
            if (chunk.length > MAX_OPENCV_CHUNK_SIZE) file->findings |= MAY_TROUBLE_LIBPNG;
            file->data_size += chunk.length;
            data_end = end;
        } else if (chunk.length > MAX_METADATA_BYTES || !has_right_crc(chunk)) {
            return false;
        } else if (is_named(chunk, "IHDR")) {
            if (!read_dimensions(file, chunk, max_pixels)) return false;
        } else if (is_named(chunk, "PLTE")) {
            if (!read_palette(file, chunk)) return false;
        } else if (is_named(chunk, "IEND")) {
            if (chunk.length) file->findings |= MAY_TROUBLE_LIBPNG;
            return is_complete(file);
        } else if (!read_metadata(file, chunk, &metadata)) {
            return false;
        }
        at = end;
    }
    return false;
}

void read_headers(PngFile *files, int64_t count, int64_t max_pixels) {
    for (PngFile *file = files; file < files + count; file++) {
        *file = (PngFile){.content = file->content, .size = file->size};
        file->is_valid = read_chunks(file, max_pixels);
    }
}

DataReader open_data(const PngFile *file) {
    return (DataReader){file->content + file->data_offset, 0, file->data_size};
}

int64_t read_data(DataReader *reader, uint8_t *out, int64_t capacity) {
    int64_t wanted = min(capacity, reader->remaining);
    for (int64_t done = 0; done < wanted;) {
        Chunk chunk = view_chunk(reader->chunk);
        int64_t size = min(chunk.length - reader->offset, wanted - done);
        memcpy(out + done, chunk.content + reader->offset, size);
        done += size;
        reader->offset += size;
        if (reader->offset == chunk.length) {
            reader->chunk += FRAMING + chunk.length;
            reader->offset = 0;
        }
    }
    reader->remaining -= wanted;
    return wanted;
}

bool check_data_crcs(const PngFile *file) {
    Chunk chunk = view_chunk(file->content + file->data_offset);
    for (; is_named(chunk, "IDAT"); chunk = view_chunk(chunk.content + chunk.length + 4))
        if (!has_right_crc(chunk)) return false;
    return true;
}
