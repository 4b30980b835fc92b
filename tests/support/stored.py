"""Reads back what `write` stored, field by field."""

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.beton.reading.values import choose_parser, holds_numbers


def list_types(path):
    fields = Storage(str(path), {}, True).fields
    return {name: it.written_as.name.removesuffix("Field") for name, it in fields.items()}


def read_bytes(path, name="image"):
    field = Storage(str(path), {}, True).fields[name]
    return [field.read_bytes(index) for index in range(len(field.metadata))]


def read_values(path, name):
    field = Storage(str(path), {}, True).fields[name]
    if holds_numbers(field):
        return field.metadata.tolist()
    return list(map(choose_parser(field), read_bytes(path, name)))
