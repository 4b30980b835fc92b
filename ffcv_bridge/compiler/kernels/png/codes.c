#include "codes.h"

enum { LENGTH_CODES = 19 };

/* A canonical code. Its symbols are sorted by the length of their codes, and then by value. */
typedef struct {
    int starts[MAX_CODE_BITS + 2]; /* By length: the index of its first symbol. */
    uint16_t symbols[MAX_SYMBOLS];
    uint16_t words[MAX_SYMBOLS]; /* In the order of the stream, with the first bit lowest. */
    int longest;
} Code;

/* By symbol: its entry if its code had no bits. */
static Entry symbol_meanings[MAX_SYMBOLS], distance_meanings[MAX_DISTANCES];
static uint8_t reversed_bytes[256];

__attribute__((constructor)) static void tabulate_meanings(void) {
    for (int byte = 0; byte < 256; byte++) {
        symbol_meanings[byte] = (Entry){.is_literal = 1, .value = byte};
        reversed_bytes[byte] = reversed_bytes[byte >> 1] >> 1 | (byte & 1) << 7;
    }
    symbol_meanings[END_OF_BLOCK] = (Entry){.value = END_OF_BLOCK};
    for (int i = 0, length = 3; i < 28; i++) {
        int extra_bits = max(i / 4 - 1, 0);
        symbol_meanings[257 + i] = (Entry){.bits = extra_bits, .match_mask = 255, .value = length};
        length += 1 << extra_bits;
    }
    symbol_meanings[285] = (Entry){.match_mask = 255, .value = 258};
    for (int i = 0, distance = 1; i < 30; i++) {
        int extra_bits = max(i / 2 - 1, 0);
        distance_meanings[i] = (Entry){.bits = extra_bits, .match_mask = 255, .value = distance};
        distance += 1 << extra_bits;
    }
}

/* The only incomplete codes that are accepted are the empty one, and a single word of one bit. */
static bool assign_words(Code *code, const uint8_t *lengths, int count) {
    int counts[MAX_CODE_BITS + 1] = {0}, next[MAX_CODE_BITS + 1];
    for (int symbol = 0; symbol < count; symbol++) counts[lengths[symbol]]++;
    int space = 0;
    code->longest = code->starts[0] = 0;
    for (int length = 0; length <= MAX_CODE_BITS; length++) {
        next[length] = code->starts[length];
        code->starts[length + 1] = code->starts[length] + counts[length];
        if (length) space += counts[length] << (MAX_CODE_BITS - length);
        if (counts[length]) code->longest = length;
    }
    if (space > 1 << MAX_CODE_BITS || (space < 1 << MAX_CODE_BITS && code->longest > 1))
        return false;
    for (int symbol = 0; symbol < count; symbol++) code->symbols[next[lengths[symbol]]++] = symbol;
    for (int i = counts[0], word = 0; i < count; i++) {
        code->words[i] = reversed_bytes[word >> 8] | reversed_bytes[word & 255] << 8;
        word += 1 << (16 - lengths[code->symbols[i]]);
    }
    return true;
}

INLINE Entry make_entry(Entry meaning, int length) {
    meaning.code_bits = length;
    if (meaning.is_literal | meaning.match_mask) meaning.bits += length;
    return meaning;
}

/* The links for n bits are those for n - 1 bits twice, plus the words of n bits. */
static void fill_table(Table *table, const Code *code, const Entry *meanings) {
    Link *links = table->links;
    links[0] = (Link){0};
    table->entries[0] = (Entry){0};
    int size = 1;
    for (int length = 1; length <= LINK_BITS; length++) {
        memcpy(links + (1 << (length - 1)), links, sizeof *links << (length - 1));
        for (int i = code->starts[length]; i < code->starts[length + 1]; i++) {
            links[code->words[i]] = (Link){size, 0};
            table->entries[size++] = make_entry(meanings[code->symbols[i]], length);
        }
    }
    for (int length = code->longest; length > LINK_BITS; length--) {
        int step = 1 << (length - LINK_BITS);
        for (int i = code->starts[length]; i < code->starts[length + 1]; i++) {
            Link *link = &links[keep_bits(code->words[i], LINK_BITS)];
            if (!link->mask) {
                *link = (Link){size, step - 1};
                size += step;
            }
            Entry entry = make_entry(meanings[code->symbols[i]], length);
            for (int at = code->words[i] >> LINK_BITS; at <= link->mask; at += step)
                table->entries[link->index + at] = entry;
        }
    }
}

static void fill_pairs(Pair *pairs, const Code *code) {
    int ends[PAIR_BITS + 1]; /* By length: the index after its last literal. */
    pairs[0] = (Pair){0};
    for (int bits = 1; bits <= PAIR_BITS; bits++) {
        memcpy(pairs + (1 << (bits - 1)), pairs, sizeof *pairs << (bits - 1));
        int end = code->starts[bits];
        for (; end < code->starts[bits + 1] && code->symbols[end] < END_OF_BLOCK; end++)
            pairs[code->words[end]] = (Pair){bits, 1, {code->symbols[end]}};
        ends[bits] = end;
        for (int first_bits = 1; first_bits < bits; first_bits++) {
            int second_bits = bits - first_bits;
            for (int i = code->starts[first_bits]; i < ends[first_bits]; i++) {
                uint8_t first = code->symbols[i];
                Pair *row = pairs + code->words[i];
                for (int j = code->starts[second_bits]; j < ends[second_bits]; j++)
                    row[code->words[j] << first_bits] = (Pair){bits, 2, {first, code->symbols[j]}};
            }
        }
    }
}

static bool make_codes(Codes *codes, const uint8_t *lengths, int symbols, int distances) {
    Code code;
    if (!lengths[END_OF_BLOCK] || !assign_words(&code, lengths, symbols)) return false;
    fill_table(&codes->symbols, &code, symbol_meanings);
    fill_pairs(codes->pairs, &code);
    int share = 0; /* A word of n bits occurs about once in 2^n symbols. */
    for (int symbol = END_OF_BLOCK + 1; symbol < symbols; symbol++)
        if (lengths[symbol]) share += 1 << (MAX_CODE_BITS - lengths[symbol]);
    codes->has_many_matches = share > (1 << MAX_CODE_BITS) / 8;
    if (!assign_words(&code, lengths + symbols, distances)) return false;
    fill_table(&codes->distances, &code, distance_meanings);
    return true;
}

void make_fixed_codes(Codes *codes) {
    uint8_t lengths[MAX_SYMBOLS + MAX_DISTANCES];
    memset(lengths, 8, MAX_SYMBOLS);
    memset(lengths + 144, 9, 256 - 144);
    memset(lengths + 256, 7, 280 - 256);
    memset(lengths + MAX_SYMBOLS, 5, MAX_DISTANCES);
    make_codes(codes, lengths, MAX_SYMBOLS, MAX_DISTANCES);
}

/* Reads the code in which the lengths of the other two codes are written. */
static bool read_length_code(Table *table, const uint8_t *input, int64_t *position) {
    static const uint8_t ORDER[] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                    11, 4,  12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[LENGTH_CODES] = {0};
    int count = 4 + take_bits(input, position, 4);
    for (int i = 0; i < count; i++) lengths[ORDER[i]] = take_bits(input, position, 3);
    Code code;
    if (!assign_words(&code, lengths, LENGTH_CODES) || code.starts[1] > LENGTH_CODES - 2)
        return false;
    fill_table(table, &code, symbol_meanings);
    return true;
}

bool read_codes(Codes *codes, const uint8_t *input, int64_t *position) {
    int64_t at = *position;
    int symbols = 257 + take_bits(input, &at, 5);
    int distances = 1 + take_bits(input, &at, 5);
    Table *table = &codes->distances; /* It is free until the lengths are known. */
    if (symbols > 286 || distances > 30 || !read_length_code(table, input, &at)) return false;
    uint8_t lengths[MAX_SYMBOLS + MAX_DISTANCES];
    for (int done = 0; done < symbols + distances;) {
        Entry entry = *look_up(table, peek_bits(input, at));
        at += entry.bits;
        if (entry.value < 16) {
            lengths[done++] = entry.value;
            continue;
        }
        bool repeats_previous = entry.value == 16; /* The other two symbols are runs of zeros. */
        int run = entry.value == 18 ? 11 + take_bits(input, &at, 7)
                                    : 3 + take_bits(input, &at, repeats_previous ? 2 : 3);
        if ((repeats_previous && !done) || done + run > symbols + distances) return false;
        memset(lengths + done, repeats_previous ? lengths[done - 1] : 0, run);
        done += run;
    }
    *position = at;
    return make_codes(codes, lengths, symbols, distances);
}
