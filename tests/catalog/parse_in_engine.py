"""Runs under an engine's interpreter: reads launches as JSON, and prints the error from vLLM's parser for each."""

import contextlib
import dataclasses
import io
import json
import sys


def serve_parser(omni):
    if omni:
        from vllm_omni.entrypoints.cli.serve import OmniServeCommand as Command
        from vllm_omni.utils.tracking_parser import TrackingArgumentParser as Parser
    else:
        from vllm.entrypoints.cli.serve import ServeSubcommand as Command
        from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser
    parser = Parser()
    Command().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def check(parser, launch):
    from vllm import envs
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    args = parser.parse_args(launch["arguments"])
    validate_parsed_serve_args(args)
    # argparse would also take the beginning of a name, which a later release may make ambiguous.
    for word in launch["arguments"]:
        if word.startswith("--") and not hasattr(args, word[2:].removeprefix("no-").replace("-", "_")):
            raise KeyError(word)
    if args.tool_call_parser:
        ToolParserManager.get_tool_parser(args.tool_call_parser)
    if args.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
    for name in launch["env"]:
        if name.startswith("VLLM_") and name not in envs.environment_variables:
            raise KeyError(name)
    for stage in (getattr(args, "stage_overrides", None) or {}).values():
        from vllm_omni.config.stage_config import StageDeployConfig
        from vllm_omni.engine.arg_utils import OmniEngineArgs

        known = {field.name for each in (StageDeployConfig, OmniEngineArgs) for field in dataclasses.fields(each)}
        if unknown := set(stage) - known:
            raise KeyError(unknown)


def parse_error(parser, launch):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            check(parser, launch)
        except SystemExit:
            return stderr.getvalue().splitlines()[-1]
        except (KeyError, TypeError, ValueError) as error:
            return repr(error)
    return None


if __name__ == "__main__":
    launches = json.load(sys.stdin)
    parser = serve_parser(omni=sys.argv[1] == "omni")
    print(json.dumps({name: parse_error(parser, launch) for name, launch in launches.items()}))
