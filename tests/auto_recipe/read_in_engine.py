"""Run by an engine's interpreter: prints which files vLLM's own code finds, for a command line and for folders."""

import json
import sys
from pathlib import Path

from vllm.config import LoadConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser


def weights(model, revision, load_config):
    return DefaultModelLoader(load_config)._prepare_weights(model, None, revision, True, None)[1]


def in_folder(folder, load_format):
    try:
        return sorted(Path(file).name for file in weights(folder, None, LoadConfig(load_format=load_format)))
    except RuntimeError:
        return []


def on_hub(words):
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args(words)[0])
    model = args.create_model_config()
    draft = args.create_speculative_config(model, ParallelConfig()).draft_model_config
    load_config = args.create_load_config()
    return {
        "model": weights(model.model, model.revision, load_config),
        "draft": weights(draft.model, draft.revision, load_config),
        "words": len(cached_tokenizer_from_config(model)),
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    print(json.dumps({"hub": on_hub(job["words"]), "folders": [in_folder(*each) for each in job["folders"]]}))
