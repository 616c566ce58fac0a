keys:
  admin: sk-example-admin
  search-team:
    key: [sk-example-old, sk-example-new]
    models: [gemma-4]
    requests-per-minute: 600
    concurrency: 32
  nightly:
    hash: sha256:23450b31187eeb95d37bde58084f2f83343a34a17a82485e7d6f2b01079eca2b
    models:
    - mine
    expires: '2099-01-01T00:00:00Z'
    tokens-per-minute: 1000
    tokens-per-day: 20000
    tokens-per-month: 300000
    weight: 0.5
    batch: true
