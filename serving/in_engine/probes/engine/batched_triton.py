"""--moe-backend batched_triton on one GPU, where no all-to-all batches the tokens."""

from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.probes import ProbeFinding, absent, present, probe
from serving.in_engine.sweep.layer import SweepLayer
from serving.in_engine.sweep.measurement import is_backend_rejection
from serving.messages.sweep import Case


@probe("batched-triton-choice", "--moe-backend batched_triton is accepted on CUDA, then fails after loading")
def batched_triton_choice() -> ProbeFinding:
    with worker_context():
        try:
            layer = SweepLayer(Case("bf16", "batched_triton"))
        except ValueError as error:
            if is_backend_rejection(error):
                return absent("It is rejected at backend selection.")
            raise
        try:
            layer.prepare_kernel()
        except (TypeError, ValueError) as error:
            if "BatchedTritonExperts" in str(error):
                return present("It is selected, but its kernel cannot be built.")
            raise
    return absent("It is selected, and its kernel is built.")
