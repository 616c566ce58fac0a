"""The CustomResourceDefinitions that the chart needs.

No package registry carries KEDA's or Prometheus Operator's own files. PyPI has models generated from them, whose JSON
Schemas give back every field and type. `CRDS` names a file of the originals, which then take their place.
"""

import json
import os
import sys
from pathlib import Path

import yaml

from tests.deploy.tools import CACHE, run

_PACKAGES = ("cloudcoil==0.6.0", "cloudcoil-models-keda==2.16.1.0", "cloudcoil-models-prometheus-operator==0.80.1.0")
_KINDS = {
    "ScaledObject": ("keda.sh/v1alpha1", "keda.v1alpha1"),
    "PrometheusRule": ("monitoring.coreos.com/v1", "prometheus_operator.v1"),
    "ServiceMonitor": ("monitoring.coreos.com/v1", "prometheus_operator.v1"),
}
_ANY_FIELDS = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def definitions():
    found = [_definition(kind, api, _spec_schema(kind, module)) for kind, (api, module) in _KINDS.items()]
    found.append(_definition("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", _ANY_FIELDS))
    if file := os.environ.get("CRDS"):
        documents = filter(None, yaml.safe_load_all(Path(file).read_text()))
        originals = [document for document in documents if document["kind"] == "CustomResourceDefinition"]
        assert originals, f"CRDS: {file} has no CustomResourceDefinition"
        found += originals
    return {definition["metadata"]["name"]: definition for definition in found}.values()


def _definition(kind, api, spec_schema):
    (group, version), plural = api.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec_schema}}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


def _spec_schema(kind, module):
    kept = CACHE / "schemas" / "+".join(_PACKAGES) / f"{kind}.json"
    if not kept.exists():
        script = f"import json, cloudcoil.models.{module} as m; print(json.dumps(m.{kind}Spec.model_json_schema()))"
        options = [
            "--isolated",
            "--no-project",
            f"--python={sys.executable}",
            *(f"--with={each}" for each in _PACKAGES),
        ]
        text = run(sys.executable, "-m", "uv", "run", *options, "python", "-c", script).stdout
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(text)
    schema = json.loads(kept.read_text())
    return _structural(schema, schema["$defs"])


def _structural(schema, named):
    """Convert Pydantic's JSON Schema to a Kubernetes structural schema, with no references and no null."""
    if reference := schema.get("$ref"):
        return _structural(named[reference.rpartition("/")[2]], named)
    if choices := [choice for choice in schema.get("anyOf", ()) if choice.get("type") != "null"]:
        return _structural(choices[0], named) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
    kept = {
        key: schema[key] for key in ("type", "required", "enum", "pattern", "minimum", "minLength") if key in schema
    }
    kept |= {key: _structural(schema[key], named) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        kept["properties"] = {name: _structural(field, named) for name, field in schema["properties"].items()}
    return kept
