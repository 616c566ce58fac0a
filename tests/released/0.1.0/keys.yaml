keys:
  admin: sk-example-admin
  search-team:
    key: [sk-example-old, sk-example-new]
    models: [gemma-4]
    requests-per-minute: 600
    concurrency: 32
