"""Writes JPEGs symbol by symbol, with codes and data that no encoder would choose."""

import struct

END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
LUMA_FACTORS = {"grey": 0x11, "4:4:4": 0x11, "4:2:2": 0x21, "4:2:0": 0x22}
COMPONENTS = {"grey": [0], "4:4:4": [0, 1, 2], "4:2:2": [0, 0, 1, 2], "4:2:0": [0, 0, 0, 0, 1, 2]}


class Code:
    """The canonical Huffman code in which each symbol has the given length."""

    def __init__(self, lengths):
        self.symbols = sorted(lengths, key=lengths.get)
        self.counts = [list(lengths.values()).count(length) for length in range(1, 17)]
        self.words = {}
        code = 0
        for symbol in self.symbols:
            self.words[symbol] = f"{code:016b}"[: lengths[symbol]]
            code += 1 << 16 - lengths[symbol]

    def write(self, symbol, value=0):
        """Return the bits of a symbol, and of a value that has the symbol's size."""
        size = symbol & 15
        return self.words[symbol] + f"{value % (1 << size) | 1 << size:b}"[1:]


def write_segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + bytes(body)


def pack_interval(bits):
    bits += "1" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00")


def write_jpeg(mcus, columns, sampling, codes, interval=0):
    """Return a JPEG of `columns` MCUs a row, from each MCU's bits and each component's codes."""
    factors = LUMA_FACTORS[sampling]
    size = 8 * (factors & 15) * len(mcus) // columns, 8 * (factors >> 4) * columns
    frame = bytearray(struct.pack(">BHHB", 8, *size, len(codes)))
    scan = bytearray([len(codes)])
    content = b"\xff\xd8" + write_segment(0xDB, [0] + [1] * 64)
    for component, pair in enumerate(codes):
        frame += bytes([component + 1, 0x11 if component else factors, 0])
        scan += bytes([component + 1, 0x11 * component])
        for is_ac, code in enumerate(pair):
            content += write_segment(0xC4, [16 * is_ac + component, *code.counts, *code.symbols])
    content += write_segment(0xC1, frame) + write_segment(0xDD, interval.to_bytes(2))
    content += write_segment(0xDA, scan + bytes([0, 63, 0]))

    step = interval or len(mcus)
    for first in range(0, len(mcus), step):
        content += pack_interval("".join(mcus[first : first + step]))
        is_last = first + step >= len(mcus)
        content += bytes([0xFF, 0xD9 if is_last else 0xD0 + first // step % 8])
    return content
