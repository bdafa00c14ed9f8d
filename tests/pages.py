"""The pages of the manual that are generated. `python tests/pages.py` writes them."""

import inspect
import re
from pathlib import Path
from typing import is_protocol as is_protocol_class

from support.capabilities import CHECKS, UNSUPPORTED
from support.model_cases import CASES

import jaxem

MODULES = ["families", "geometry", "protocols", "priors", "online", "plot", "sklearn", "testing"]
CAPABILITIES = """# What each model can do

Each cell is a test in `tests/conformance`, from whose list `python tests/pages.py` writes
this page. A ✓ is checked against differences, repeated rows or the plain fit. A number is a refusal
with a clear error, for that reason. A row that names several parts tests them in one model.

{table}

{reasons}

Sequences are streamed and sharded whole, so one sequence alone is refused. A `Custom` family with
its own `update` needs all the rows at once, as do components whose entries an `Equal` ties in a
numerical M-step. Logistic probabilities and the families from `GLM` to `VonMisesFisher` have no
conjugate prior, so their rows test the prior on the rest of the model.
"""
API = """# API reference

`python tests/pages.py` writes this page from the docstrings, which `help` shows in full.
"""
INTERNAL = {"missingness", "listed", "steps", "spread"}


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def capabilities():
    reasons = list(dict.fromkeys(reason for reason, _ in UNSUPPORTED.values()))

    def cell(*index):
        return str(1 + reasons.index(UNSUPPORTED[index][0])) if index in UNSUPPORTED else "✓"

    rows = [[name, *(cell(name, check) for check in CHECKS)] for name in CASES]
    notes = "\n".join(f"{number}. It has {reason}." for number, reason in enumerate(reasons, 1))
    return CAPABILITIES.format(table=format_table(["", *CHECKS], rows), reasons=notes)


def format_api_entry(name, value):
    is_protocol = inspect.isclass(value) and is_protocol_class(value)
    if (
        is_protocol
        or name in ("FitResult", "Flags", "Status")
        or not inspect.isfunction(value.__init__ if inspect.isclass(value) else value)
    ):
        call = name
    else:
        kept = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(value).parameters.values()
            if parameter.name not in INTERNAL
        ]
        call = name + re.sub(r"=(\w+)\([^()]+\)", r"=\1()", str(inspect.Signature(kept)))
    summary = inspect.getdoc(value).split("\n\n")[0].replace("\n", " ").replace("``", "`")
    return [text.replace("|", "\\|") for text in (f"`{call}`", summary)]


def render_api_page():
    sections = [API]
    for module in [jaxem, *(getattr(jaxem, name) for name in MODULES)]:
        values = {name: getattr(module, name) for name in module.__all__}
        rows = [format_api_entry(name, value) for name, value in values.items() if callable(value)]
        sections.append(f"## `{module.__name__}`\n\n{format_table(['Name', 'What it is'], rows)}\n")
    return "\n".join(sections)


DOCS = Path(__file__).parents[1] / "docs"
GENERATED = {DOCS / "capabilities.md": capabilities, DOCS / "api.md": render_api_page}

if __name__ == "__main__":
    for path, page in GENERATED.items():
        path.write_text(page(), "utf-8")
