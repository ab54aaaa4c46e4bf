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
        try:
            entry = first_steps.entry_for(case, earlier.get(case, {}))
        except ValueError as error:
            sys.exit(str(error))
        if entry != earlier.get(case):
            print(f"Recorded {case}")
        lines.append(f"{json.dumps(case)}: {json.dumps(entry, allow_nan=False)}")
    first_steps.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
