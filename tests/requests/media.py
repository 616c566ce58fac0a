"""Media for requests, as data URLs."""

import base64
import struct
import zlib


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def red_png(side, *, red_is_transparent=False):
    """An RGB image, with no alpha channel."""
    chunks = [
        _chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)),
        _chunk(b"tRNS", struct.pack(">HHH", 255, 0, 0)) if red_is_transparent else b"",
        _chunk(b"IDAT", zlib.compress((b"\0" + b"\xff\0\0" * side) * side)),
        _chunk(b"IEND", b""),
    ]
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()


def red_video(side, frames):
    """vLLM's format for a list of frames, each of which may be any image."""
    return "data:video/jpeg;base64," + ",".join([red_png(side).partition(",")[2]] * frames)
