"""Proxies HTTP requests and WebSocket sessions to replicas: admission, routing, retries and billing."""
