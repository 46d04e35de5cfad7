"""The Python examples of the docs. The detector of docs/adapters.md is also the small model that most tests use."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


EXAMPLE = {"__name__": __name__}
exec(read_python_blocks("docs/adapters.md")[0], EXAMPLE)
TinyDetector, TinyAdapter = EXAMPLE["TinyDetector"], EXAMPLE["TinyAdapter"]  # pickle looks them up here
