#include "streams.h"

enum {
    LOOKUPS = 57 / PAIR_BITS, /* One load has enough bits for this many. */
    MIN_PART_BYTES = 128,
};

static void start_stream(Stream *stream, int64_t position, int64_t end) {
    stream->position = position;
    stream->end = end;
    stream->first_literal = stream->literal_count = stream->first_match = stream->match_count = 0;
}

/* The hot loop keeps these in registers. */
typedef struct {
    int64_t position;
    uint8_t *out;
} Cursor;

INLINE Cursor load_cursor(Stream *stream) {
    return (Cursor){stream->position, stream->literals + stream->literal_count};
}

INLINE void store_cursor(Stream *stream, Cursor cursor) {
    stream->position = cursor.position;
    stream->literal_count = cursor.out - stream->literals;
}

/* Decodes one symbol of any kind, with no branch. Returns false if it stays in front of it. */
INLINE bool decode_symbol(Stream *stream, Cursor *cursor, const Codes *codes,
                          const uint8_t *input) {
    uint64_t bits = peek_bits(input, cursor->position);
    const Entry *symbol = look_up(&codes->symbols, bits);
    uint64_t later_bits = bits >> symbol->bits;
    const Entry *distance = look_up(&codes->distances, later_bits);
    int64_t taken = symbol->bits + (distance->bits & symbol->match_mask);
    int64_t is_literal = symbol->is_literal;
    int64_t match_count = stream->match_count;
    stream->match_count = match_count + (symbol->match_mask & 1);
    stream->matches[match_count] = (Match){
        .literals_before = cursor->out - stream->literals,
        .length = add_extra_bits(symbol, bits),
        .distance = add_extra_bits(distance, later_bits),
    };
    *cursor->out = symbol->value;
    cursor->out += is_literal;
    cursor->position += taken;
    return taken;
}

/* Advances `count` streams until the first stops or any reaches its end.
 *
 * In each turn, a stream looks up pairs of literals. Any other symbol makes it wait, with no
 * branch, for `decode_symbol`. If the block `has_many_matches`, calling that in every turn costs
 * less than mispredicting when it is needed.
 */
INLINE void advance(Stream *restrict streams, int count, const Codes *restrict codes,
                    const uint8_t *restrict input, bool has_many_matches) {
    const int lookups = has_many_matches ? 2 : LOOKUPS;
    Cursor cursors[STREAMS];
    UNROLLED for (int i = 0; i < count; i++) cursors[i] = load_cursor(&streams[i]);
    for (bool is_done = false; !is_done;) {
        bool is_waiting[STREAMS];
        uint64_t bits[STREAMS]; /* The top bit marks how far they have been shifted. */
        UNROLLED for (int i = 0; i < count; i++)
            bits[i] = peek_bits(input, cursors[i].position) | 1ull << 63;
        UNROLLED for (int lookup = 0; lookup < lookups; lookup++) {
            UNROLLED for (int i = 0; i < count; i++) {
                Pair pair = codes->pairs[keep_bits(bits[i], PAIR_BITS)];
                memcpy(cursors[i].out, pair.literals, sizeof pair.literals);
                cursors[i].out += pair.count;
                bits[i] >>= pair.bits;
                is_waiting[i] = has_many_matches || !pair.bits;
            }
        }
        UNROLLED for (int i = 0; i < count; i++) cursors[i].position += __builtin_clzll(bits[i]);
        UNROLLED for (int i = 0; i < count; i++) {
            if (is_waiting[i] && !decode_symbol(&streams[i], &cursors[i], codes, input) && i == 0)
                is_done = true;
            if (RARELY(cursors[i].position >= streams[i].end)) is_done = true;
        }
    }
    UNROLLED for (int i = 0; i < count; i++) store_cursor(&streams[i], cursors[i]);
}

ALSO_FOR("bmi2") static void advance_all(Stream *streams, const Codes *codes,
                                         const uint8_t *input) {
    if (codes->has_many_matches) advance(streams, STREAMS, codes, input, true);
    else advance(streams, STREAMS, codes, input, false);
}

ALSO_FOR("bmi2") static void finish(Stream *stream, const Codes *codes, const uint8_t *input) {
    if (stream->position < stream->end) advance(stream, 1, codes, input, false);
}

/* Extends a finished stream to a boundary that the next one has too, and trims that one. */
ALSO_FOR("bmi2") static bool join(Stream *stream, Stream *next, Stream *replay, const Codes *codes,
                                  const uint8_t *input) {
    start_stream(replay, stream->end, min(stream->end + 8 * SYNC_BYTES, next->position));
    Cursor known = load_cursor(stream);
    Cursor guessed = load_cursor(replay);
    bool has_moved = true;
    while (has_moved && known.position != guessed.position && guessed.position < replay->end) {
        if (known.position < guessed.position)
            has_moved = decode_symbol(stream, &known, codes, input);
        else has_moved = decode_symbol(replay, &guessed, codes, input);
    }
    store_cursor(stream, known);
    next->first_literal = guessed.out - replay->literals;
    next->first_match = replay->match_count;
    return known.position == guessed.position;
}

int decode_round(Round *round, const Codes *codes, const uint8_t *input, int64_t position,
                 int64_t end) {
    Stream *streams = round->streams;
    int64_t part = (end - position) / (8 * STREAMS) * 8; /* Whole bytes suit codes of 8 bits. */
    int count = part < 8 * MIN_PART_BYTES ? 1 : STREAMS;
    if (count == 1) part = end - position;
    for (int i = 0; i < count; i++)
        start_stream(&streams[i], position + i * part, position + (i + 1) * part);
    if (count > 1) advance_all(streams, codes, input);
    Stream *last = streams;
    finish(last, codes, input);
    while (last < streams + count - 1 && join(last, last + 1, &round->replay, codes, input))
        finish(++last, codes, input);
    return last - streams + 1;
}
