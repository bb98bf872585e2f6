"""Turns mutable objects into values that hash at once, and runs each call on each value only once."""

import io
import pickle


class Frozen:
    """Equal objects share one of these, so identity stands for equality."""

    __slots__ = ("pickled", "value")


class Freezer:
    """Objects count as equal only if all of their pickles' bytes are, so no field can be overlooked."""

    def __init__(self):
        self._known = {}
        self._calls = {}

    def freeze(self, value):
        """Of an object with a `view`, `value` keeps only that."""
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        pickler.fast = True  # No references to earlier objects, which would tell equal strings apart.
        pickler.dump(value)
        if (frozen := self._known.get(key := buffer.getvalue())) is None:
            frozen = self._known[key] = Frozen()
            frozen.pickled = pickle.dumps(value)
            frozen.value = value.view() if hasattr(value, "view") else value
        return frozen

    def call(self, frozen, method, *arguments):
        """The object after the call and the items that the call returns, or None if it returns None."""
        key = frozen, method, arguments
        if key not in self._calls:
            thawed = pickle.loads(frozen.pickled)
            items = getattr(thawed, method)(*(a.value if isinstance(a, Frozen) else a for a in arguments))
            self._calls[key] = None if items is None else (self.freeze(thawed), [*map(self.freeze, items)])
        return self._calls[key]
