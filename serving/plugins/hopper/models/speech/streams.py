"""Batches the chunks of many streams into calls of code2wav, and replays those from CUDA graphs."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serving.plugins.hopper.models.speech.code2wav import Code2Wav

_ROWS = (1, 2, 4, 8)
# The last is vllm-omni's steady chunk.
_FRAMES = (2, 8, 25)
# For rows of padding.
_UNUSED_SLOT = 0


class _Piece(NamedTuple):
    codes: Tensor  # [groups, frames]
    slot: int
    start: int


class _Call(NamedTuple):
    """`run` decodes what `codes` and `places`, the rows' slots and starts, hold at that time."""

    codes: Tensor
    places: Tensor
    run: Callable[[], Tensor]


class _Decoder:
    """Pads each batch to one of a few shapes."""

    def __init__(self, module: Any, slots: int) -> None:
        self.model = Code2Wav(module, slots, _FRAMES[-1])
        self._calls = {}
        # The largest first, so that the others reuse its graph's memory.
        for rows, length in product(reversed(_ROWS), reversed(_FRAMES)):
            codes = torch.zeros(rows, self.model.groups, length, dtype=torch.int64, device=self.model.device)
            places = torch.zeros(2, rows, dtype=torch.int32, device=self.model.device)
            self._calls[rows, length] = _Call(codes, places, partial(self.model, codes, *places))

    def capture(self) -> None:
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        for shape, call in self._calls.items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                call.run()
            with torch.cuda.graph(graph, pool=pool, stream=stream):
                output = call.run()
            self._calls[shape] = call._replace(run=partial(_replay, graph, output))

    def decode(self, pieces: Sequence[_Piece]) -> list[Tensor]:
        """Returns each piece's audio. No piece is longer than the longest shape."""
        vocoder, audio = self.model.vocoder, {}
        order = sorted(range(len(pieces)), key=lambda index: -pieces[index].codes.shape[1])
        for first in range(0, len(order), _ROWS[-1]):
            batch = {index: pieces[index] for index in order[first : first + _ROWS[-1]]}
            for (index, piece), samples in zip(batch.items(), self._run([*batch.values()]), strict=False):
                end = piece.codes.shape[1] * vocoder.samples_per_frame
                audio[index] = samples[0 if piece.start else vocoder.delay : end]
        return [audio[index] for index in range(len(pieces))]

    def _run(self, batch: Sequence[_Piece]) -> Tensor:
        rows = next(size for size in _ROWS if size >= len(batch))
        call = self._calls[rows, next(size for size in _FRAMES if size >= batch[0].codes.shape[1])]
        for row, piece in enumerate(batch):
            call.codes[row, :, : piece.codes.shape[1]] = piece.codes
        padding = rows - len(batch)
        slots, starts = [piece.slot for piece in batch], [piece.start for piece in batch]
        places = [*slots, *[_UNUSED_SLOT] * padding, *starts, *[0] * padding]
        on_host = torch.tensor(places, dtype=torch.int32, device="cpu", pin_memory=call.places.is_cuda)
        call.places.view(-1).copy_(on_host, non_blocking=True)
        return call.run()


def _replay(graph: Any, output: Tensor) -> Tensor:
    graph.replay()
    return output.clone()


@dataclass
class _Stream:
    slot: int
    frames: int = 0


class StreamDecoder:
    """Keeps the state of the `capacity` streams that were decoded last.

    Any other stream starts again from the earlier frames that come with each chunk, as vllm-omni's decoder always does.
    """

    def __init__(self, module: Any, capacity: int) -> None:
        self._decoder = _Decoder(module, 1 + capacity)
        self._free, self._streams = [*range(1, 1 + capacity)], OrderedDict[str, _Stream]()

    def capture(self) -> None:
        self._decoder.capture()

    def decode(self, chunks: Sequence[tuple[str, Tensor, int]]) -> list[Tensor]:
        """Returns each chunk's new audio. A chunk is a request id, codes [groups, frames], and how many are not new."""
        streams, pending, repeated = [], [], []
        for request_id, _, _ in chunks:
            if request_id in self._streams:
                self._streams.move_to_end(request_id)
        for request_id, codes, earlier in chunks:
            streams.append(stream := self._stream(request_id))
            if not 0 < earlier <= stream.frames:
                stream.frames = 0
            pending.append(codes[:, earlier:] if stream.frames else codes)
            repeated.append(0 if stream.frames else earlier)

        parts: list[list[Tensor]] = [[] for _ in chunks]
        for first in range(0, max((codes.shape[1] for codes in pending), default=0), _FRAMES[-1]):
            pieces = {
                row: _Piece(codes[:, first : first + _FRAMES[-1]], stream.slot, stream.frames)
                for row, (codes, stream) in enumerate(zip(pending, streams, strict=True))
                if first < codes.shape[1]
            }
            for (row, piece), audio in zip(pieces.items(), self._decoder.decode([*pieces.values()]), strict=True):
                parts[row].append(audio)
                streams[row].frames += piece.codes.shape[1]
        return [self._join(*each) for each in zip(parts, repeated, strict=True)]

    def release(self, request_ids: Iterable[str]) -> None:
        self._free += [self._streams.pop(each).slot for each in request_ids if each in self._streams]

    def _stream(self, request_id: str) -> _Stream:
        if request_id not in self._streams:
            if not self._free:
                self.release([next(iter(self._streams))])
            self._streams[request_id] = _Stream(self._free.pop())
        return self._streams[request_id]

    def _join(self, parts: list[Tensor], repeated_frames: int) -> Tensor:
        model = self._decoder.model
        if not parts:
            return torch.empty(0, dtype=torch.float32, device=model.device)
        audio = parts[0] if len(parts) == 1 else torch.cat(parts)
        return audio[max(0, repeated_frames * model.vocoder.samples_per_frame - model.vocoder.delay) :]
