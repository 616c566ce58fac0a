description: A tiny chat model that needs no GPU
checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
weights-gb: 0.3
options:
  max-model-len: 2048
gpus:
  cpu:
    verified: served with its real weights; greedy tokens match Transformers
reference: demo.json
known-answers:
  confirmed: true
  max-tokens: 16
  prompts:
    - {ask: "What is the capital of France?", expect: Paris}
    - {ask: "What is the capital of Japan?", expect: Tokyo}
