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

_CLAIM = {"persistentVolumeClaim": {"claimName": "usage"}}
STORE_FILE_ON_A_CLAIM = {
    "replicas": 1,
    "config": {"store": "/ledger/usage.db"},
    "extraVolumes": [{"name": "ledger"} | _CLAIM],
    "extraVolumeMounts": [{"name": "ledger", "mountPath": "/ledger/"}],
}
DATA_ON_A_CLAIM = {"replicas": 1, "podSpec": {"volumes": [{"name": "gateway-data"} | _CLAIM]}}
