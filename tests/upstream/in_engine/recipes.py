"""vLLM's config and API server for a recipe's command line."""

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext

from serving.in_engine.fake_gpu.layers import in_process_inspection
from tests.catalog.parse_in_engine import serve_parser
from tests.upstream.in_engine.server import Server


class Recipes:
    def __init__(self, command_lines):
        self._command_lines, self._parser, self._servers = command_lines, serve_parser(omni=False), {}

    def config(self, recipe, *options):
        arguments = AsyncEngineArgs.from_cli_args(self._arguments(recipe, *options))
        with in_process_inspection():
            return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)

    def server(self, recipe):
        if recipe not in self._servers:
            self._servers[recipe] = Server(self._arguments(recipe), self.config(recipe))
        return self._servers[recipe]

    def _arguments(self, recipe, *options):
        arguments = self._parser.parse_args([*self._command_lines[recipe], *options])
        arguments.model = arguments.model_tag
        return arguments
