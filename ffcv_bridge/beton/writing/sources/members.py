"""Parses a sample's files by their extensions, as WebDataset does. No pickle is ever run."""

import io
import json
import re

import numpy as np
import torch

from ffcv_bridge.beton.writing.records import Text

_INTEGER = re.compile(r"[-+]?\d+")


def load_json(content: bytes | str) -> object:
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def parse_member(kind: str, content: bytes) -> object:
    """Return the value of a file with the extension `kind`. Images and unknown kinds stay bytes."""
    match kind:
        case "cls" | "cls2" | "class" | "count" | "id" | "index" | "inx":
            if not (text := content.decode("utf-8-sig").strip()):
                raise ValueError(f"its .{kind} file is empty")
            return int(text) if _INTEGER.fullmatch(text) else Text(text)
        case "txt" | "text" | "transcript" | "caption":
            return Text(content.decode("utf-8-sig"))
        case "json" | "jsn":
            value = load_json(content)
            return Text(value) if isinstance(value, str) else value
        case "npy":
            return np.load(io.BytesIO(content))
        case "npz":
            return dict(np.load(io.BytesIO(content)))
        case "pt" | "pth":
            return torch.load(io.BytesIO(content), "cpu", weights_only=True)
    return content
