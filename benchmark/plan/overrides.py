"""Sharing the `--set` values out among the methods of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from fsbench.core.errors import InputError
from fsbench.core.names import canonical, choose, suggestion
from fsbench.methods.api.settings import setting_names
from fsbench.methods.api.spec import MethodSpec
from fsbench.options.fields import flag
from fsbench.options.groups import OPTIONS


def share_overrides(given: Mapping[str, Any], methods: Sequence[MethodSpec]) -> dict[str, dict[str, Any]]:
    """`key` goes to every method that has it; `method.key` goes to that method, and wins."""
    shared: dict[str, dict[str, Any]] = {method.name: {} for method in methods}
    for typed in sorted(given, key=lambda key: "." in key):
        scope, _, key = typed.rpartition(".")
        names = [choose("method in --set or --grid", scope, shared)] if scope else list(shared)
        candidates = [method for method in methods if method.name in names]
        known = [(method.name, name) for method in candidates for name in setting_names(method.Settings)]
        takers = [(method, name) for method, name in known if canonical(name) == canonical(key)]
        if not takers and canonical(key) in map(canonical, OPTIONS):
            raise InputError(
                f"'{key}' is an option, not a setting of {', '.join(names)}. Write {flag(key)}, or in a study file "
                "put it above [set] and [grid]."
            )
        if not takers:
            keys = list(dict.fromkeys(name for _, name in known))
            offer = f"Choose from: {', '.join(keys)}." if keys else "There are none to set."
            raise InputError(f"Unknown setting '{key}' for {', '.join(names)}.{suggestion(key, keys)} {offer}")
        for method, name in takers:
            shared[method][name] = given[typed]
    return shared
