/* The samples that a crop needs, on their way from blocks of coefficients to rows of pixels. */
#pragma once

#include "loops.h"

/* The planes are rings of this many MCU rows, so their size does not grow with the height. */
enum { RING_ROWS = 8 };

/* `bottom` and `right` are exclusive. */
typedef struct {
    int top, bottom, left, right;
} Box;

typedef struct {
    /* Each run of eight is repeated for every lane of the widest vector. */
    _Alignas(64) int16_t quantizers[64 * MAX_VECTOR_SIZE / 16];
    Box blocks;        /* Those that the crop needs. */
    int height, width; /* Of the whole component, in samples. */
    uint8_t *ring;     /* Starts at the top left of `Planes.mcus`. */
    int64_t stride;
} Plane;

typedef struct {
    Plane planes[MAX_COMPONENTS];
    const Header *header;
    const Loops *loops;
    Box crop;       /* Its top moves down as rows are written. */
    Box mcus;       /* Those that the crop needs. */
    int16_t *blend; /* See `RowSamples`. */
    uint8_t *out;   /* For the row at the top of `crop`. */
    Order order;
    bool has_overflowed; /* See COLUMN_LIMIT. */
} Planes;

/* Finds what the crop needs. Returns how many bytes of memory `place_planes` must be given. */
int64_t plan_planes(const Header *header, const Loops *loops, Box crop, Order order, uint8_t *out,
                    Planes *planes);

void place_planes(Planes *planes, uint8_t *memory);

/* Takes `count` MCUs of one row. Adds up their DC differences, and transforms the needed blocks. */
void add_mcus(Planes *planes, int row, int column, int count, int16_t *coefficients,
              int16_t predictors[MAX_COMPONENTS]);

/* Call this for each MCU row in turn, once the rows above `mcu_row` are complete. Writes the pixels
 * that need no others, from the even column at or before the crop. Only the last row stays in use.
 */
void write_pixels(Planes *planes, int mcu_row);
