/* One walk through a scan leaves the processor waiting for each lookup, so the scan is cut into
 * parts that are walked in one loop. Each starts on a guess: that an MCU starts there.
 *
 * Huffman codes resynchronise, so a wrong guess soon arrives at a true block. Nothing depends on
 * that. The ends that a part found are adopted only from one that equals the true walk's, in both
 * position and place in the MCU. Until then, the true walk goes on alone.
 */
#include "scanning.h"

#include <stdlib.h>

#include "automaton.h"

enum {
    WALKERS = 8,
    /* A part starts this many bytes early, which is enough for most guesses to come right. */
    LEAD = 192,
    MIN_PART_SIZE = 64,
    MAX_PART_SIZE = 1 << 14,
    /* Walkers take this many pairs of steps between checks, and so may pass the end of a part. */
    STRIDE = 8,
    OVERSHOOT_BITS = 2 * STRIDE * MAX_STEP_BITS,
};

_Static_assert(8 * (LEAD + WALKERS * MAX_PART_SIZE) + OVERSHOOT_BITS < 1 << POSITION_BITS,
               "positions must fit in marks");
_Static_assert(OVERSHOOT_BITS / 8 + 16 <= SCAN_SLACK, "walkers must stay in the slack");

typedef struct {
    int64_t interval;
    int64_t start, stop; /* In bytes. */
    int64_t first, last; /* Its marks are ends[first, last). The first is the guess. */
} Part;

typedef struct {
    const Header *header;
    const Scan *scan;
    const Automaton *automaton;
    int64_t part_size;
    int64_t capacity; /* Of `ends`, for each walker. */
    Mark *ends;
    int64_t origin; /* The byte that the positions in `ends` count from. */
    uint32_t *starts;
    int64_t found; /* The number of true blocks so far. starts[found] is where they end. */
} Scanner;

/* Returns the mark at the end of the block before number `block`. */
static Mark mark_start(const Scanner *scanner, int64_t block, int64_t position) {
    uint32_t blocks_per_mcu = scanner->header->blocks_per_mcu;
    Mark place = ((uint32_t)block + blocks_per_mcu - 1) % blocks_per_mcu;
    return (STAGES * place + FULL) << POSITION_BITS | position;
}

ALSO_FOR("bmi2") static void walk_parts(const Scanner *scanner, Part *parts, int count) {
    const Automaton *automaton = scanner->automaton;
    const uint8_t *bytes = scanner->scan->bytes + scanner->origin;
    Mark *ends = scanner->ends;
    const Walker parked = (Mark)PARKED << POSITION_BITS;
    Walker walkers[WALKERS];
    uint32_t stops[WALKERS];
    for (int i = count; i < WALKERS; i++) {
        walkers[i] = parked;
        stops[i] = 1;
    }
    for (int i = 0; i < count; i++) {
        parts[i].first = 1 + i * scanner->capacity; /* Parked walkers write to ends[0]. */
        ends[parts[i].first] = mark_start(scanner, 0, 8 * (parts[i].start - scanner->origin));
        walkers[i] = parts[i].first << 32 | ends[parts[i].first];
        stops[i] = 8 * (parts[i].stop - scanner->origin) + 1;
    }
    while (count) {
        for (int round = 0; round < STRIDE; round++) {
            uint64_t bits[WALKERS];
            UNROLLED for (int i = 0; i < WALKERS; i++)
                bits[i] = peek(bytes, get_position(walkers[i]));
            UNROLLED for (int i = 0; i < 2 * WALKERS; i++)
                take_step(automaton, &walkers[i % WALKERS], &bits[i % WALKERS], ends);
        }
        UNROLLED for (int i = 0; i < WALKERS; i++) {
            if (USUALLY(get_position(walkers[i]) < stops[i])) continue;
            parts[i].last = walkers[i] >> 32;
            walkers[i] = parked;
            count--;
        }
    }
}

/* Takes the true walk one block further, unless that is faulty or starts after `end` bits. */
static bool walk_alone(Scanner *scanner, int64_t end) {
    uint32_t start = scanner->starts[scanner->found];
    if (start >= end) return false;
    Mark ends[4];
    Walker walker = mark_start(scanner, scanner->found, start % 8);
    while (walker >> 32 < 2) {
        uint64_t bits = peek(scanner->scan->bytes + start / 8, get_position(walker));
        UNROLLED for (int i = 0; i < 2; i++) take_step(scanner->automaton, &walker, &bits, ends);
    }
    scanner->starts[++scanner->found] = start / 8 * 8 + get_position(ends[1]);
    return !is_faulty(ends[1]);
}

static bool adopt(Scanner *scanner, const Mark *restrict ends, int64_t count) {
    uint32_t *starts = scanner->starts + scanner->found + 1;
    uint32_t origin = 8 * scanner->origin;
    uint32_t faults = 0;
    for (int64_t i = 0; i < count; i++) {
        starts[i] = origin + get_position(ends[i]);
        faults |= is_faulty(ends[i]);
    }
    scanner->found += count;
    return !faults;
}

/* Takes the true walk through a part. */
static bool join(Scanner *scanner, const Part *part) {
    const Scan *scan = scanner->scan;
    const uint32_t *edges = scan->edges + part->interval;
    int64_t length = (int64_t)scanner->header->restart_interval * scanner->header->blocks_per_mcu;
    int64_t goal = min((part->interval + 1) * length, scan->block_count);
    int64_t end = 8 * (int64_t)edges[1];

    const Mark *mark = scanner->ends + part->first, *stop = scanner->ends + part->last;
    while (scanner->found < goal) {
        int64_t position = scanner->starts[scanner->found] - 8 * scanner->origin;
        while (mark < stop && get_position(*mark) < position) mark++;
        if (mark == stop) break;
        Mark truth = mark_start(scanner, scanner->found, 0);
        if (get_position(*mark) == position && get_place(*mark) == get_place(truth)) {
            if (!adopt(scanner, mark + 1, min(stop - mark - 1, goal - scanner->found)))
                return false;
            break;
        }
        if (!walk_alone(scanner, end)) return false;
    }
    if (part->stop < edges[1]) return true;

    while (scanner->found < goal)
        if (!walk_alone(scanner, end)) return false;
    if (divide_up(scanner->starts[goal], 8) != edges[1]) return false;
    scanner->starts[goal] = end;
    return true;
}

static bool walk_scan(Scanner *scanner) {
    const Scan *scan = scanner->scan;
    for (int64_t interval = 0, at = 0; interval < scan->interval_count;) {
        Part parts[WALKERS];
        int count = 0;
        for (; count < WALKERS && interval < scan->interval_count; count++) {
            uint32_t left = scan->edges[interval + 1] - at;
            int64_t start = max(at - LEAD, scan->edges[interval]);
            if (left > scanner->part_size) left /= divide_up(left, scanner->part_size);
            at += left;
            parts[count] = (Part){.interval = interval, .start = start, .stop = at};
            interval += at == scan->edges[interval + 1];
        }
        scanner->origin = parts[0].start;
        walk_parts(scanner, parts, count);
        for (int i = 0; i < count; i++)
            if (!join(scanner, &parts[i])) return false;
    }
    return true;
}

bool find_blocks(const Header *header, const Huffman *huffman, const Scan *scan, uint32_t *starts) {
    int64_t size = scan->edges[scan->interval_count];
    int64_t part_count = WALKERS * (size / (WALKERS * MAX_PART_SIZE) + 1);
    int64_t part_size = max(divide_up(size, part_count), MIN_PART_SIZE);
    int64_t capacity = (8 * (LEAD + part_size) + OVERSHOOT_BITS) / MIN_BLOCK_BITS + 4;
    Automaton *automaton = build_automaton(header, huffman, size);
    Mark *ends = malloc((1 + WALKERS * capacity) * sizeof *ends);
    Scanner scanner = {header, scan, automaton, part_size, capacity, ends, .starts = starts};
    starts[0] = 0;
    bool is_valid = automaton && ends && walk_scan(&scanner);
    free(automaton);
    free(ends);
    return is_valid;
}
