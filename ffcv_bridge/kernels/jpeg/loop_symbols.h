/* Huffman decoding of several streams in one loop.
 *
 * Each symbol's position depends on the lookup before it, so one stream leaves the processor mostly
 * waiting. Several streams fill those waits, provided that no branch is mispredicted: the cursor
 * alone selects the next table, even across the end of a block.
 */
#include "loops.h"

static int decode_symbols(Streams *streams) {
    uint64_t bits[STREAMS], cursors[STREAMS];
    int stopped;
    UNROLLED for (int i = 0; i < STREAMS; i++) {
        bits[i] = streams->readers[i].bits;
        cursors[i] = streams->cursors[i];
    }
    for (;;) {
        UNROLLED for (int i = 0; i < STREAMS; i++) {
            /* The addresses stay in memory, which leaves x86 enough registers for the rest. */
            const uint8_t *volatile *at = &streams->readers[i].at;
            BitReader reader = start_reading(*at, __builtin_ctzll(bits[i]));
            bits[i] = reader.bits;
            *at = reader.at;
        }
        UNROLLED for (int step = 0; step < SYMBOLS_PER_REFILL * STREAMS; step++) {
            int i = step % STREAMS;
            const Entry *entry = look_up(&streams->huffman, streams->lookups[cursors[i]], bits[i]);
            if (__builtin_expect(!entry->shift, 0)) {
                stopped = i;
                goto stop;
            }
            cursors[i] = (cursors[i] + entry->advance) | entry->skip;
            streams->coefficients[i][streams->places[cursors[i]]] = take_value(&bits[i], entry);
        }
    }
stop:
    UNROLLED for (int i = 0; i < STREAMS; i++) {
        streams->readers[i].bits = bits[i];
        streams->cursors[i] = cursors[i];
    }
    return stopped;
}
