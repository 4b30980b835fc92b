/* Huffman decoding of several streams in one loop.
 *
 * Each symbol's position depends on the lookup before it, so one stream leaves the processor mostly
 * waiting. Several streams fill those waits, provided that no branch is mispredicted: the cursor
 * alone selects the next table, even across the end of a block.
 */
#include "loops.h"

/* Returns false, and changes nothing, if the symbol's entry has a shift of 0. */
INLINE bool decode_symbol(Streams *streams, int i, uint64_t *bits, uint64_t *cursor) {
    const Entry *entry = look_up(&streams->huffman, streams->lookups[*cursor], *bits);
    if (RARELY(!entry->shift)) return false;
    *cursor = (*cursor + entry->advance) | entry->skip;
    streams->coefficients[i][streams->places[*cursor]] = take_value(bits, entry);
    return true;
}

/* The address stays in memory, which leaves x86 enough registers for the rest. */
INLINE void refill_stream(Streams *streams, int i, uint64_t *bits) {
    const uint8_t *volatile *at = &streams->readers[i].at;
    BitReader reader = start_reading(*at, __builtin_ctzll(*bits));
    *bits = reader.bits;
    *at = reader.at;
}

/* Compilers keep separate variables in registers more reliably than the elements of arrays. */
#define EACH_STREAM(action) action(0) action(1) action(2) action(3) action(4)
#define LOAD(i) uint64_t bits##i = streams->readers[i].bits, cursor##i = streams->cursors[i];
#define SAVE(i) streams->readers[i].bits = bits##i, streams->cursors[i] = cursor##i;
#define REFILL(i) refill_stream(streams, i, &bits##i);
#define DECODE(i) if (!decode_symbol(streams, i, &bits##i, &cursor##i)) { stopped = i; break; }

static int decode_symbols(Streams *streams) {
    _Static_assert(STREAMS == 5 && SYMBOLS_PER_REFILL == 3, "the loop is unrolled by hand");
    int stopped;
    EACH_STREAM(LOAD)
    for (;;) {
        EACH_STREAM(REFILL)
        EACH_STREAM(DECODE)
        EACH_STREAM(DECODE)
        EACH_STREAM(DECODE)
    }
    EACH_STREAM(SAVE)
    return stopped;
}
