"""The outcomes of a sweep so far, a line for each, so that it can be stopped and taken up again."""

import json
from pathlib import Path

from sweeper.cases import Outcome


class Journal:
    def __init__(self, path):
        self._path = path and Path(path)
        lines = self._path.read_text().splitlines() if path and self._path.exists() else []
        self._outcomes = {
            (family, name): Outcome(*outcome) for family, name, *outcome in map(json.loads, lines)
        }

    def get(self, case):
        return self._outcomes.get((case.family, case.name))

    def add(self, case, outcome):
        self._outcomes[case.family, case.name] = outcome
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps([case.family, case.name, *outcome]), file=file)
