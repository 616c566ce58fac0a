"""The gateway's config file and API keys: schema, loading, hot reload and editing."""
