"""Record tests/fixtures/first-steps.json afresh, after an intended change to a built-in method. Any CPU will do.

A case that still agrees with its record keeps it, so the diff shows only the methods that changed.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import first_steps

if __name__ == "__main__":
    earlier, lines = first_steps.recorded(), []
    for case in sorted(first_steps.CASES):
        figures, found = earlier.get(case, {}), first_steps.measure(case)
        if first_steps.changed(found, figures):
            print(f"Recorded {case}")
            figures = {name: [float(f"{value:.10g}") for value in values] for name, values in found.items()}
        lines.append(f"{json.dumps(case)}: {json.dumps(figures, allow_nan=False)}")
    first_steps.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
