"""Keeping one test's registrations from the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import registry


@contextlib.contextmanager
def isolated_registrations() -> Iterator[None]:
    """On leaving, the registry is as it was: new registrations are removed, and removed or changed ones are back."""
    with registry._lock:
        before = {
            target: (found, found._has_own_translation, found._treatment.lowering, found._treatment.gate)
            for target, found in registry._registrations.items()
        }
    try:
        yield
    finally:
        with registry._lock:
            for target, found in list(registry._registrations.items()):
                if target not in before or before[target][0] is not found:
                    found.remove()
            for target, (found, has_own_translation, lowering, gate) in before.items():
                found._has_own_translation = has_own_translation
                found._treatment.lowering, found._treatment.gate = lowering, gate
                if target not in registry._registrations:
                    # The old object takes over the new one's routes, so that its owner can still remove it.
                    found._keys = registry.register(target)._keys
                    registry._registrations[target] = found
