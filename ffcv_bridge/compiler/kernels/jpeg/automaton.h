/* A finite automaton that skips the symbols of a scan without a branch, often several at a time.
 *
 * It never stops: an invalid symbol just ends its block, in a state that shows the fault.
 */
#pragma once

#include "huffman.h"

enum {
    POSITION_BITS = 21,
    MAX_STEP_BITS = 31,
    MIN_BLOCK_BITS = 2,
    /* A state is STAGES * the block's place in its MCU + its stage. A stage below FULL is the index
     * of the block's next coefficient. FAULTY, ENDED and ESCAPED are added to such an index.
     */
    STAGES = 256,
    FULL = 64,
    FAULTY = 65,
    ENDED = 128,   /* By an end-of-block symbol. */
    ESCAPED = 192, /* The next code is too long for the first table. */
    /* In this state, a step changes nothing. */
    PARKED = 6 * STAGES,
};

/* A state, above a bit position of POSITION_BITS. A step is the difference between two marks. */
typedef uint32_t Mark;

/* A number of finished blocks, above a mark. */
typedef uint64_t Walker;

typedef struct {
    /* By state: what to add to a walker before its step, and the table of steps. As with
     * `Codebook.lookup`, the low six bits of a table's index are also its shift.
     */
    int64_t moves[PARKED + 1];
    int32_t lookups[PARKED + 1];
    Mark steps[];
} Automaton;

/* `huffman` must be built for the header. Larger scans get larger tables. The caller frees the
 * result, which is NULL if memory ran out.
 */
Automaton *build_automaton(const Header *header, const Huffman *huffman, int64_t scan_size);

INLINE uint32_t get_position(Mark mark) { return mark & ((1 << POSITION_BITS) - 1); }

INLINE uint32_t get_state(Mark mark) { return mark >> POSITION_BITS; }

INLINE uint32_t get_place(Mark mark) { return get_state(mark) / STAGES; }

INLINE bool is_faulty(Mark mark) { return get_state(mark) % STAGES - FAULTY <= ENDED - FAULTY; }

/* Takes a step over the start of *bits, of which `peek` gives enough for two. It leaves its mark in
 * ends[the number of blocks finished before it], so those below the walker's number end blocks.
 */
INLINE void take_step(const Automaton *automaton, Walker *walker, uint64_t *bits, Mark *ends) {
    uint32_t state = get_state(*walker);
    int64_t lookup = automaton->lookups[state];
    uint64_t step = automaton->steps[lookup + (int64_t)(*bits >> (lookup & 63))];
    *walker += automaton->moves[state];
    Mark *end = ends + (*walker >> 32);
    *end = *walker += step;
    *bits <<= step % 64;
}
