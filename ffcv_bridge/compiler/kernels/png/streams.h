/* Decodes the symbols of a deflate block, from several places at once.
 *
 * Each symbol's position depends on the one before it, so one stream leaves the processor mostly
 * idle. Huffman codes resynchronise: a stream that starts on a guess is right from the first symbol
 * boundary that it shares with the stream before it. A stream that shares none is dropped, so a
 * guess can cost time but never changes the result.
 */
#pragma once

#include "codes.h"

enum {
    STREAMS = 4,
    PART_BYTES = 1024,  /* The most input that a stream is given. */
    SYNC_BYTES = 128,   /* It may read this much more, to meet the next one. */
    OVERRUN_BYTES = 32, /* No load or store goes further than this beyond its data. */
    ROUND_BYTES = STREAMS * PART_BYTES + SYNC_BYTES + OVERRUN_BYTES,
    MAX_STREAM_SYMBOLS = 8 * (PART_BYTES + SYNC_BYTES + OVERRUN_BYTES),
};

typedef struct {
    uint16_t literals_before;  /* In its whole stream. */
    uint16_t length, distance; /* An invalid distance is 0. */
} Match;

typedef struct {
    int64_t position, end;
    /* Whatever comes before `first_literal` and `first_match` was decoded from a wrong guess. */
    int64_t first_literal, literal_count, first_match, match_count;
    uint8_t literals[MAX_STREAM_SYMBOLS + OVERRUN_BYTES];
    Match matches[MAX_STREAM_SYMBOLS];
} Stream;

typedef struct {
    Stream streams[STREAMS];
    Stream replay; /* Repeats the start of a stream, to find its symbol boundaries. */
} Round;

/* Decodes from `position` to about `end`, which is at most STREAMS * PART_BYTES further on.
 *
 * It stops in front of the end of the block or an invalid symbol, and may stop sooner. Returns the
 * number of streams that follow one another without a gap. The last of them has the new position.
 */
int decode_round(Round *round, const Codes *codes, const uint8_t *input, int64_t position,
                 int64_t end);
