# Defaults for every engine. The GPU's presets and the recipe override them.
env:
  VLLM_NO_USAGE_STATS: 1            # no usage reports to upstream
  DO_NOT_TRACK: 1                   # nor from the hub client
  VLLM_MEDIA_URL_ALLOW_REDIRECTS: 0 # a redirect could lead from an allowed domain to any other
options:
  # vLLM reads an empty list as "any domain". No host can have this name, so only data URLs load.
  allowed-media-domains: [no-domain-is-allowed.invalid]
  shutdown-timeout: 120             # seconds to finish streams; vLLM's default cuts them off
  enable-prompt-tokens-details: true # responses report how many prompt tokens were cached
# Two of vLLM's ways to start faster stay off. The startup plan skips a trial graph capture that the text pin does not
# make, and ignores a change of gpu-memory-utilization. The weight daemon would keep a sleeping model's weights on the
# GPU, and the Hopper kernels have not run with it.
