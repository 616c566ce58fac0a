"""engines.json: a row for each model and workload, with each engine's rate and details under its name."""

import json


class Record:
    """Saved after every result. A model's first new result drops its old rows, so that no row mixes two runs."""

    def __init__(self, path):
        self._path, self._new = path, {}
        self._earlier = json.loads(path.read_text()) if path.exists() else []

    @property
    def rows(self):
        measured = {model for model, _ in self._new}
        return [*(row for row in self._earlier if row["model"] not in measured), *self._new.values()]

    def add(self, model, workload, name, rate=None, **details):
        row = self._new.setdefault((model, workload), {"model": model, "workload": workload})
        if rate is not None:
            row[name] = rate
        for key, value in details.items():
            row.setdefault(key, {})[name] = value
        self._path.write_text(json.dumps(self.rows))
        print(f"{model}, {workload}, {name}: {details}", flush=True)
