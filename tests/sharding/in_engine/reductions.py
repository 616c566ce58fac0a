"""Fakes the all-reduces that share a scale between ranks. Ranks load one by one, so the result needs a second pass."""

from collections import Counter

import torch.distributed
from torch.distributed import ReduceOp


class FakeAllReduceMax:
    """Replaces `torch.distributed.all_reduce`. A rank gets the largest value that the call has had so far."""

    def __init__(self):
        self.values, self._calls = {}, Counter()
        torch.distributed.all_reduce = self._all_reduce

    def start_round(self):
        self._calls.clear()

    def _all_reduce(self, tensor, op=ReduceOp.SUM, group=None):
        if op != ReduceOp.MAX:  # a sum says which ranks share a node
            return
        ranks, rank = tuple(torch.distributed.get_process_group_ranks(group)), torch.distributed.get_rank()
        self._calls[ranks, rank] += 1
        call = ranks, self._calls[ranks, rank]
        self.values[call] = tensor.maximum(self.values.get(call, tensor))
        tensor.copy_(self.values[call])
