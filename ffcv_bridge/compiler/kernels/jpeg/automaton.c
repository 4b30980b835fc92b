#include "automaton.h"

#include <stdlib.h>

enum {
    SINGLE_BITS = 9,
    MAX_GROUP_BITS = 12,
    /* A group of symbols advances by at most this much, and is not used so near a block's end. */
    MAX_GROUP_ADVANCE = 8,
    ALIGNMENT = 64,
};

static const Mark INVALID = (Mark)FAULTY << POSITION_BITS | MIN_BLOCK_BITS;
static const Mark ESCAPE = (Mark)ESCAPED << POSITION_BITS;

/* The tables of one codebook: for a short code, for any longer one, and for groups of symbols. */
typedef struct {
    int32_t single, escaped, group;
} Lookups;

static Mark make_step(const Codebook *codebook, int code, int length) {
    int symbol = codebook->symbols[code + codebook->offsets[length - 1]];
    Mark advance = (symbol >> 4) + 1;
    if (!codebook->is_dc && !(symbol & 15) && symbol != SIXTEEN_ZEROS) {
        if (symbol != END_OF_BLOCK) return INVALID;
        advance = ENDED;
    }
    return advance << POSITION_BITS | (length + (symbol & 15));
}

/* Returns the first pattern of `bits` bits that starts with no code of up to `length` bits. */
static int find_limit(const Codebook *codebook, int length, int bits) {
    return length ? codebook->limits[length - 1] >> (16 - bits) : 0;
}

static int find_longest_code(const Codebook *codebook) {
    int length = 16;
    while (length > 1 && codebook->limits[length - 2] == codebook->limits[15]) length--;
    return length;
}

/* Writes the steps for the patterns of `bits` bits that start with no code of `skipped` bits or
 * fewer. groups[2^n, 2^(n + 1)), if given, has the steps that can follow within n bits, or 0.
 */
INLINE void fill_steps(const Codebook *codebook, int skipped, int bits, const Mark *groups,
                       Mark otherwise, Mark *restrict out) {
    Mark *end = out + (1 << bits) - find_limit(codebook, skipped, bits);
    for (int length = skipped + 1; length <= bits; length++) {
        int span = 1 << (bits - length);
        int stop = find_limit(codebook, length, length);
        for (int code = find_limit(codebook, length - 1, length); code < stop; code++) {
            Mark step = make_step(codebook, code, length);
            int left = bits - (int)get_position(step);
            int room = MAX_GROUP_ADVANCE - (int)get_state(step);
            if (groups && left > 1 && room >= 0) {
                const Mark *next = groups + (1 << left);
                for (int i = 0; i < 1 << left; i++)
                    out[i] = step + ((int)(get_state(next[i]) % ENDED) <= room ? next[i] : 0);
                for (int i = 1 << left; i < span; i *= 2) memcpy(out + i, out, i * sizeof *out);
            } else {
                for (int i = 0; i < span; i++) out[i] = step;
            }
            out += span;
        }
    }
    while (out < end) *out++ = otherwise;
}

/* Returns the lookup for a table of patterns from `first` on, after the first *used steps. */
static int32_t place_table(int bits, int first, int *used) {
    int start = *used + ((first - bits - *used) & (ALIGNMENT - 1));
    *used = start + (1 << bits) - first;
    return start - first;
}

static Lookups place_tables(const Codebook *codebook, int group_bits, int *used) {
    int longest = find_longest_code(codebook);
    int first = find_limit(codebook, SINGLE_BITS, longest);
    Lookups lookups = {.single = place_table(SINGLE_BITS, 0, used)};
    lookups.escaped = place_table(longest, first, used);
    lookups.group = group_bits ? place_table(group_bits, 0, used) : lookups.single;
    return lookups;
}

static void fill_tables(const Codebook *codebook, Lookups lookups, Mark *steps) {
    int longest = find_longest_code(codebook);
    int first = find_limit(codebook, SINGLE_BITS, longest);
    fill_steps(codebook, 0, SINGLE_BITS, NULL, ESCAPE, steps + lookups.single);
    fill_steps(codebook, SINGLE_BITS, longest, NULL, INVALID, steps + (lookups.escaped + first));
    if (lookups.group == lookups.single) return;

    Mark groups[1 << MAX_GROUP_BITS];
    int bits = -lookups.group & 63;
    for (int n = 2; n < bits; n++) fill_steps(codebook, 0, n, groups, 0, groups + (1 << n));
    fill_steps(codebook, 0, bits, groups, ESCAPE, steps + lookups.group);
}

/* Fills in the states of the block at `place` in an MCU. `by_code` follows `Header.codes`. */
static void link_states(Automaton *automaton, const Header *header, const Lookups *by_code,
                        int place) {
    int next_place = (place + 1) % header->blocks_per_mcu;
    const Component *own = &header->components[find_component(header, place)];
    const Component *next = &header->components[find_component(header, next_place)];
    Lookups ac = by_code[own->ac];
    int64_t *moves = automaton->moves + STAGES * place;
    int32_t *lookups = automaton->lookups + STAGES * place;
    for (int k = 0; k < FULL; k++) {
        moves[k] = 0;
        lookups[k] = k + MAX_GROUP_ADVANCE < FULL ? ac.group : ac.single;
        moves[ESCAPED + k] = -(int64_t)ESCAPE;
        lookups[ESCAPED + k] = ac.escaped;
    }
    lookups[ESCAPED] = by_code[own->dc].escaped;
    int64_t move = (1ll << 32) + (STAGES * (next_place - place) - FULL) * (1ll << POSITION_BITS);
    for (int stage = FULL; stage < ESCAPED; stage++, move -= 1 << POSITION_BITS) {
        moves[stage] = move;
        lookups[stage] = by_code[next->dc].single;
    }
}

Automaton *build_automaton(const Header *header, const Huffman *huffman, int64_t scan_size) {
    /* A table is worth building if it has a small fraction as many steps as will be taken. */
    int group_bits = min(MAX_GROUP_BITS, 60 - __builtin_clzll(scan_size | 1));
    Lookups lookups[MAX_CODES];
    int used = 0;
    int parked = place_table(1, 0, &used);
    for (int i = 0; i < header->code_count; i++) {
        bool has_groups = !huffman->codebooks[i].is_dc && group_bits >= SINGLE_BITS;
        bool is_chroma = i != header->components[0].ac; /* It has fewer symbols to skip. */
        int bits = has_groups ? max(group_bits - is_chroma, SINGLE_BITS) : 0;
        lookups[i] = place_tables(&huffman->codebooks[i], bits, &used);
    }

    Automaton *automaton = malloc(sizeof *automaton + used * sizeof(Mark));
    if (!automaton) return NULL;
    for (int i = 0; i < header->code_count; i++)
        fill_tables(&huffman->codebooks[i], lookups[i], automaton->steps);
    for (int place = 0; place < header->blocks_per_mcu; place++)
        link_states(automaton, header, lookups, place);
    automaton->moves[PARKED] = 0;
    automaton->lookups[PARKED] = parked;
    automaton->steps[parked] = automaton->steps[parked + 1] = 0;
    return automaton;
}
