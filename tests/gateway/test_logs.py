import json
from pathlib import Path

from serving.gateway import logs


def test_any_value_can_be_logged(capfd):
    logs.log("odd", text="\udcff", path=Path("/a"))
    logs._flush()
    assert json.loads(capfd.readouterr().err.splitlines()[-1]).items() >= {"text": "\udcff", "path": "/a"}.items()
