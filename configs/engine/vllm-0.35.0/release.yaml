base-image: vllm/vllm-openai:v0.35.0
cuda: [13, 2]
# For the options in dropped.json. One that is not here makes a recipe run on the older release.
translations:
  enable-mamba-fine-grained-prefix-cache: enable-mamba-shared-prefix-checkpoint
  log-config-file: logging-config.pylogging_config_file
  moe-backend=flashinfer_moe_ep_mega_cutedsl: moe-backend=flashinfer_moe_ep_cutedsl
  kernel-config.moe_backend=flashinfer_moe_ep_mega_cutedsl: kernel-config.moe_backend=flashinfer_moe_ep_cutedsl
  speculative-config.moe_backend=flashinfer_moe_ep_mega_cutedsl: speculative-config.moe_backend=flashinfer_moe_ep_cutedsl
  structured-outputs-config.backend=lm-format-enforcer: structured-outputs-config.backend=auto
  tokenizer-mode=slow: tokenizer-mode=hf
  collect-detailed-traces=all,model: collect-detailed-traces=all
  collect-detailed-traces=all,worker: collect-detailed-traces=all
  collect-detailed-traces=model,all: collect-detailed-traces=all
  collect-detailed-traces=model,worker: collect-detailed-traces=all
  collect-detailed-traces=worker,all: collect-detailed-traces=all
  collect-detailed-traces=worker,model: collect-detailed-traces=all
  # Nothing read these.
  ec-transfer-config.ec_parallel_size: null
  ec-transfer-config.ec_rank: null
  kv-transfer-config.kv_buffer_size: null
  kv-transfer-config.kv_ip: null
  kv-transfer-config.kv_parallel_size: null
  kv-transfer-config.kv_rank: null
  # These bore on speed alone, and are left out.
  compilation-config.pass_config.enable_sp: null
  compilation-config.pass_config.fuse_gemm_comms: null
  compilation-config.pass_config.sp_min_token_num: null
  disable-cascade-attn: null
  kernel-config.unquantized_moe_backend: null
  mamba-cache-mode: null
  speculative-config.disable_eagle_block_drop: null
  speculative-config.disable_padded_drafter_batch: null
