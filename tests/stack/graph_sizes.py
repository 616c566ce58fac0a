"""Run by an engine's interpreter: the sizes of the CUDA graphs for prompts and for decoding, on a stand-in GPU."""

import json

from serving.in_engine.stand_ins import gpu
from serving.in_engine.starter import capture_fewer_graphs

CASES = {
    "default": {"max_num_seqs": 512},
    "few requests": {"max_num_seqs": 64},
    "chosen": {"max_num_seqs": 512, "max_cudagraph_capture_size": 512},
    "piecewise": {"max_num_seqs": 512, "compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    "draft": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}},
}


def sizes():
    from serving.in_engine.stand_ins.layers import engine_config

    found = {}
    for name, arguments in json.loads(json.dumps(CASES)).items():
        config = engine_config(enforce_eager=False, max_num_batched_tokens=8192, **arguments)
        # The core resolves it again.
        config.__post_init__()
        graphs = config.compilation_config
        found[name] = [graphs.prefill_cudagraph_capture_token_sizes, graphs.decode_cudagraph_capture_request_sizes]
    return found


if __name__ == "__main__":
    gpu.install()
    before = sizes()
    capture_fewer_graphs()
    print(json.dumps([before, sizes()]))
