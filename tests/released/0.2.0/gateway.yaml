models:
  gemma-4:
    recipe: gemma-4
    replicas: [dns+http://gemma-4-headless:8000]
  mine:
    recipe: recipes/demo.yaml
    replicas: [http://10.0.0.5:8000/v1, https://10.0.0.6:8000]
    aliases: [default]
    known-answers: {prompts: [{ask: "What is 2 + 2?", expect: ["4", four]}], max-tokens: 8}
    guard: warn
    routing: round-robin
    adapters: [sql]
    fallbacks: [gemma-4]
    reference: reference.json
    reference-confirmed: true
    wait: 30
    replica-concurrency: 64
    queue: 16
    stored-responses: true
    engine-key: engine-example
keys-file: keys.yaml
store: valkey://:example@10.0.0.7:6379
cors-origins: [https://chat.example.com]
