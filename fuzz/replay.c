/* Runs the target without libFuzzer, which gcc lacks: on each file, and on seeded mutations of it.
 *
 *     replay MUTATIONS FILE...
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SIZE = 1 << 20 };

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

static uint32_t draw_below(uint32_t limit) {
    static uint64_t state;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 32) % limit;
}

static size_t mutate(uint8_t *bytes, size_t size) {
    /* The request, the table and the headers come first, and deserve most of the changes. */
    static const size_t REACHES[] = {20, 64, 700, MAX_SIZE};
    size_t reach = REACHES[draw_below(4)], at = draw_below(reach < size ? reach : size);
    switch (draw_below(8)) {
    case 0: memmove(bytes + at, bytes + at + 1, size - at - 1); return size - 1;
    case 1: return size - draw_below(size) / 4;
    case 2: bytes[at] = 0xFF; return size;
    case 3: bytes[at] = draw_below(256); return size;
    default: bytes[at] ^= 1 << draw_below(8); return size;
    }
}

int main(int count, char **arguments) {
    static uint8_t seed[MAX_SIZE], input[MAX_SIZE];
    int mutations = count > 1 ? atoi(arguments[1]) : 0, runs = 0;
    for (int i = 2; i < count; i++) {
        FILE *file = fopen(arguments[i], "rb");
        if (!file) return perror(arguments[i]), 1;
        size_t seed_size = fread(seed, 1, MAX_SIZE, file);
        fclose(file);
        for (int round = 0; round <= mutations; round++, runs++) {
            size_t size = seed_size;
            memcpy(input, seed, size);
            for (int changes = round ? 1 + draw_below(3) : 0; changes && size; changes--)
                size = mutate(input, size);
            LLVMFuzzerTestOneInput(input, size);
        }
    }
    printf("%d runs\n", runs);
    return 0;
}
