"""Stock's command line with `parallel_stage_init`, a setting for which it has no flag. Run it in a stock engine."""

from vllm_omni.entrypoints.cli import main, serve


def serve_in_parallel(arguments, command=serve.OmniServeCommand.cmd):
    arguments.parallel_stage_init = True
    arguments.explicit_keys |= {"parallel_stage_init"}
    command(arguments)


if __name__ == "__main__":
    serve.OmniServeCommand.cmd = staticmethod(serve_in_parallel)
    main.main()
