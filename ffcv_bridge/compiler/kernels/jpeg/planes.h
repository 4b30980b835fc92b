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
    void *memory;
} Planes;

/* Finds what the crop needs. Returns false if memory ran out. The caller frees `planes->memory`. */
bool open_planes(const Header *header, const Loops *loops, Box crop, Order order, uint8_t *out,
                 Planes *planes);

/* Transforms the needed blocks of `count` MCUs in one row. Returns false if one overflowed. */
bool add_mcus(const Planes *planes, int row, int column, int count, const int16_t *coefficients);

/* Call this for each MCU row in turn, once the rows above `mcu_row` are complete. Writes the pixels
 * that need no others, from the even column at or before the crop. Only the last row stays in use.
 */
void write_pixels(Planes *planes, int mcu_row);
