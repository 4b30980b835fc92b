#include "inflate.h"

#include <stdlib.h>

#include "checksums.h"
#include "streams.h"

enum {
    MAX_DISTANCE = 1 << 15,
    MAX_LENGTH = 258,
    INPUT_BYTES = 1 << 15,
    OUTPUT_BYTES = 1 << 17, /* At least this much is inflated between two calls of the sink. */
    /* The most that is written between two checks for room. */
    MAX_WRITE = MAX_STREAM_SYMBOLS + MAX_LENGTH + 2 * OVERRUN_BYTES,
};

enum { STORED, FIXED, DYNAMIC }; /* The types of block. */

typedef struct {
    Codes codes;
    bool has_fixed_codes;
    Round round;

    DataReader reader;
    int64_t position, end; /* In bits. Zeros follow the end. */
    uint8_t input[INPUT_BYTES + MAX_HEADER_BYTES + 2 * OVERRUN_BYTES];

    Sink *sink;
    uint32_t adler;
    /* In `window`: the first byte that is not consumed, not in `adler`, and not written. */
    uint8_t *unconsumed, *unsummed, *out;
    uint8_t *limit;
    uint8_t window[];
} Inflater;

/* Ensures that the input holds a whole header or round, unless the stream ends sooner.
 * Returns false if its end has been reached.
 */
static bool refill(Inflater *self) {
    int64_t used = self->position / 8;
    int64_t kept = self->end / 8 - used;
    if (kept < ROUND_BYTES && self->reader.remaining) {
        memmove(self->input, self->input + used, kept);
        kept += read_data(&self->reader, self->input + kept, INPUT_BYTES - kept);
        memset(self->input + kept, 0, MAX_HEADER_BYTES + 2 * OVERRUN_BYTES);
        self->position %= 8;
        self->end = 8 * kept;
    }
    return self->position < self->end;
}

static bool drain(Inflater *self) {
    self->adler = update_adler(self->adler, self->unsummed, self->out - self->unsummed);
    self->unsummed = self->out;
    int64_t used = self->sink->consume(self->sink, self->unconsumed, self->out - self->unconsumed);
    self->unconsumed += max(used, 0);
    return used >= 0;
}

/* Call it once `out` has passed `limit`. */
static bool make_room(Inflater *self) {
    if (!drain(self)) return false;
    int64_t unconsumed = self->out - self->unconsumed;
    int64_t kept = max(unconsumed, MAX_DISTANCE);
    memmove(self->window, self->out - kept, kept);
    self->unsummed = self->out = self->window + kept;
    self->unconsumed = self->out - unconsumed;
    return true;
}

/* Copies forwards, in whole vectors. A vector must not need what it writes itself. */
INLINE void copy_vectors(uint8_t *to, const uint8_t *from, int64_t size) {
    store_bytes(to, load_bytes(from));
    for (int64_t done = 16; done < size; done += 32) {
        store_bytes(to + done, load_bytes(from + done));
        store_bytes(to + done + 16, load_bytes(from + done + 16));
    }
}

INLINE void copy_match(uint8_t *out, int64_t length, int64_t distance) {
    /* By distance: its largest multiple that fits a vector. */
    static const uint8_t PERIODS[] = {0, 16, 16, 15, 16, 15, 12, 14, 16, 9, 10, 11, 12, 13, 14, 15};
    if (distance >= min(length, 16)) {
        copy_vectors(out, out - distance, length);
        return;
    }
    Bytes pattern = (Bytes){0} + out[-1];
    if (distance > 1) {
        UNROLLED for (int i = 0; i < 16; i++) out[i] = out[i - distance];
        if (length <= 16) return;
        pattern = load_bytes(out);
    }
    int64_t period = PERIODS[distance];
    for (int64_t done = 0; done < length; done += 2 * period) {
        store_bytes(out + done, pattern);
        store_bytes(out + done + period, pattern);
    }
}

static bool write_stream(Inflater *self, const Stream *stream) {
    int64_t literal = stream->first_literal;
    uint8_t *out = self->out;
    for (int64_t i = stream->first_match;; i++) {
        if (RARELY(out > self->limit)) {
            self->out = out;
            if (!make_room(self)) return false;
            out = self->out;
        }
        if (i == stream->match_count) break;
        Match match = stream->matches[i];
        copy_vectors(out, stream->literals + literal, match.literals_before - literal);
        out += match.literals_before - literal;
        literal = match.literals_before;
        if (RARELY(!match.distance || match.distance > out - self->window)) return false;
        copy_match(out, match.length, match.distance);
        out += match.length;
    }
    memcpy(out, stream->literals + literal, stream->literal_count - literal);
    self->out = out + stream->literal_count - literal;
    return true;
}

static bool inflate_symbols(Inflater *self) {
    while (refill(self)) {
        int64_t end = min(self->position + 8 * STREAMS * PART_BYTES, self->end);
        int count = decode_round(&self->round, &self->codes, self->input, self->position, end);
        for (int i = 0; i < count; i++)
            if (!write_stream(self, &self->round.streams[i])) return false;
        self->position = self->round.streams[count - 1].position;
        const Entry *next = look_up(&self->codes.symbols, peek_bits(self->input, self->position));
        if (!next->bits) {
            self->position += next->code_bits;
            return next->value == END_OF_BLOCK;
        }
    }
    return false;
}

static void skip_to_byte(Inflater *self) { self->position += -self->position & 7; }

static bool copy_stored_block(Inflater *self) {
    skip_to_byte(self);
    int64_t remaining = take_bits(self->input, &self->position, 16);
    if ((remaining ^ take_bits(self->input, &self->position, 16)) != 0xFFFF) return false;
    while (remaining) {
        if (!refill(self) || (self->out > self->limit && !make_room(self))) return false;
        int64_t size = min(min(remaining, MAX_STREAM_SYMBOLS), (self->end - self->position) / 8);
        memcpy(self->out, self->input + self->position / 8, size);
        self->out += size;
        self->position += 8 * size;
        remaining -= size;
    }
    return true;
}

static bool inflate_block(Inflater *self) {
    int type = take_bits(self->input, &self->position, 2);
    if (type == STORED) return copy_stored_block(self);
    if (type == FIXED) {
        if (!self->has_fixed_codes) make_fixed_codes(&self->codes);
    } else if (type != DYNAMIC || !read_codes(&self->codes, self->input, &self->position)) {
        return false;
    }
    self->has_fixed_codes = type == FIXED;
    return inflate_symbols(self);
}

static bool read_zlib_header(Inflater *self, int64_t min_window) {
    int header = load_be16(self->input);
    int64_t window = 256 << (header >> 12);
    bool is_deflate = (header >> 8 & 15) == 8;
    bool needs_dictionary = header & 32;
    self->position = 16;
    return header % 31 == 0 && is_deflate && !needs_dictionary && window <= MAX_DISTANCE &&
           window >= min(min_window, MAX_DISTANCE);
}

static bool inflate_stream(Inflater *self, int64_t min_window) {
    if (!refill(self) || !read_zlib_header(self, min_window)) return false;
    for (bool is_last = false; !is_last;) {
        if (!refill(self)) return false;
        is_last = take_bits(self->input, &self->position, 1);
        if (!inflate_block(self)) return false;
    }
    skip_to_byte(self);
    return refill(self) && self->end - self->position == 32 && drain(self) &&
           load_be32(self->input + self->position / 8) == self->adler;
}

bool inflate_data(DataReader reader, Sink *sink, int64_t min_window) {
    int64_t capacity = max(MAX_DISTANCE, sink->unit) + OUTPUT_BYTES;
    Inflater *self = malloc(sizeof *self + capacity + MAX_WRITE + sink->overrun);
    if (!self) return false;
    self->has_fixed_codes = false;
    self->reader = reader;
    self->position = self->end = 0;
    self->sink = sink;
    self->adler = ADLER_START;
    self->unconsumed = self->unsummed = self->out = self->window;
    self->limit = self->window + capacity;
    bool is_valid = inflate_stream(self, min_window);
    free(self);
    return is_valid;
}
