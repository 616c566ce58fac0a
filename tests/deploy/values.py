"""Values that several of the chart's tests share."""

EVERY_OPTION = {
    "image": {"registry": "registry.example.com/team/", "pullSecrets": ["pull"]},
    "check": {"enabled": True},
    "hubToken": {"value": "hf_example"},
    "weights": {"existingClaim": "weights", "hubCache": True, "offline": True},
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "nginx", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True},
    "dashboard": {"enabled": True},
    "networkPolicy": {"gatewayFrom": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
}
