"""Where each row of a batch stands in its grammar."""

import dataclasses
import enum

import jax
import numpy as np

from jaxkern._guide.row import ROW_WORDS, STATUS


class Status(enum.IntEnum):
    """The values of `GuideState.status`."""

    RUNNING = 0
    FINISHED = 1  # It took a stop token where its text was complete.
    REJECTED = 2  # It took a token that was not allowed, or its slot does not hold its grammar.
    STUCK = 3  # No text of its grammar is sure to fit in its `max_tokens`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GuideState:
    """An immutable pytree whose leaves lead with the row axes. `Guide.start` makes one."""

    _words: jax.Array

    @property
    def status(self) -> jax.Array:
        """`int32[...]`: each row's `Status`."""
        return self._words[..., STATUS]

    @property
    def done(self) -> jax.Array:
        """`bool[...]`: whether each row is no longer running."""
        return self.status != int(Status.RUNNING)

    def __repr__(self) -> str:
        words = self._words  # a pytree's leaf need not be an array that can be read here
        is_readable = isinstance(words, np.ndarray) or (
            isinstance(words, jax.Array)
            and not isinstance(words, jax.core.Tracer)
            and not words.is_deleted()
            and words.is_fully_addressable
        )
        if not is_readable or words.shape[-1:] != (ROW_WORDS,):
            return f"<GuideState: {words!r}>"
        names = {status.value: status.name for status in Status}
        rows = np.array2string(
            np.asarray(words)[..., STATUS],
            separator=", ",
            threshold=16,
            formatter={"int": lambda status: names.get(int(status), str(status))},
        )
        return f"<GuideState: status={rows}>"
