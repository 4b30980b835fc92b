/* The CRC of a PNG chunk, and the checksum of a zlib stream. */
#pragma once

#include "platform.h"

enum { ADLER_START = 1 };

uint32_t compute_crc(const uint8_t *bytes, int64_t size);

uint32_t update_adler(uint32_t adler, const uint8_t *bytes, int64_t size);
