"""One call of a kernel: its batch and core shapes, and the three ways to compute it.

Those are the reference, the custom call, and the custom call on each shard of a mesh.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core import partition
from jaxkern._core.custom_call import CustomCall

if TYPE_CHECKING:
    from jaxkern._core.primitive import Kernel

_T = TypeVar("_T")


class Core(NamedTuple):
    """The type of one batch element of an operand or result."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class Groups(NamedTuple):
    """The sets of batch elements that a kernel sums over."""

    number: int  # on one device, if the batch is spread over all of them
    size: int


def given(items: Iterable[_T | None]) -> list[_T]:
    return [item for item in items if item is not None]


def restore(items: Iterable[_T], present: Iterable[bool]) -> list[_T | None]:
    remaining = iter(items)
    return [next(remaining) if here else None for here in present]


def _batched(batch: tuple[int, ...], core: Core | None) -> jax.ShapeDtypeStruct | None:
    return jax.ShapeDtypeStruct((*batch, *core.shape), core.dtype) if core else None


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of a call. Its methods take the operands that are present."""

    kernel: "Kernel"
    present: tuple[bool, ...]
    param_items: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={value}' for name, value in self.param_items)})"

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.param_items)

    @property
    def positions(self) -> list[int]:
        return [position for position, here in enumerate(self.present) if here]

    @property
    def core_ranks(self) -> list[int]:
        described = self.kernel.core_ranks
        ranks = described(**self.params) if callable(described) else described
        return [ranks[position] for position in self.positions]

    @property
    def summed_rank(self) -> int:
        return self.params["summed_rank"] if self.kernel.summed else 0

    def batch_ranks(self, operands: Sequence[Any]) -> list[int]:
        return [a.ndim - rank for a, rank in zip(operands, self.core_ranks, strict=True)]

    def batch_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        ranks = self.batch_ranks(operands)
        return max((a.shape[:rank] for a, rank in zip(operands, ranks, strict=True)), key=len)

    def operand_cores(self, operands: Sequence[Any]) -> list[Core | None]:
        ranks = self.batch_ranks(operands)
        cores = [Core(a.shape[rank:], a.dtype) for a, rank in zip(operands, ranks, strict=True)]
        return restore(cores, self.present)

    def result_cores(self, operands: Sequence[Any]) -> Sequence[Core | None]:
        return self.kernel.results(*self.operand_cores(operands), **self.params)

    def kept_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        """The batch axes that are not summed."""
        batch = self.batch_shape(operands)
        return batch[: len(batch) - self.summed_rank]

    def splits_a_core(self, operands: Sequence[jax.Array]) -> bool:
        """Whether an Explicit mesh axis splits a core that is not to be gathered."""
        return any(
            partition.splits_core(operand, rank) and position not in self.kernel.gathered
            for operand, rank, position in zip(
                operands, self.core_ranks, self.positions, strict=True
            )
        )

    def gather(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            partition.gather_core(operand, rank) if position in self.kernel.gathered else operand
            for operand, rank, position in zip(
                operands, self.core_ranks, self.positions, strict=True
            )
        ]

    def given_results(self, operands: Sequence[Any]) -> list[tuple[Core, bool]]:
        """The core of each result that is present, and whether it is summed."""
        cores = enumerate(self.result_cores(operands))
        return [(core, position in self.kernel.summed) for position, core in cores if core]

    def reference(self, *operands: jax.Array, without: Collection[int] = ()) -> list[jax.Array]:
        def mapped(*elements: jax.Array) -> list[jax.Array]:
            restored = enumerate(restore(elements, self.present))
            kept = (None if position in without else a for position, a in restored)
            return given(self.kernel.reference(*kept, **self.params))

        ranks = self.batch_ranks(operands)
        for axis in reversed(range(max(ranks))):
            mapped = jax.vmap(mapped, [0 if axis < rank else None for rank in ranks])
        return self._finish_sums(mapped(*operands), operands)

    def _finish_sums(
        self, results: Sequence[jax.Array], operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        axes = tuple(range(len(self.kept_shape(operands)), len(self.batch_shape(operands))))
        return [
            result.sum(axes).astype(core.dtype) if summed else result
            for result, (core, summed) in zip(results, self.given_results(operands), strict=True)
        ]

    def native(
        self,
        *operands: jax.Array,
        slots: tuple[int, ...] | None = None,
        partitioned_rank: int = 0,
        devices: int = 1,
    ) -> list[jax.Array]:
        """With `slots`, a summed result has that batch shape and holds unrounded partial sums."""
        batch, params = self.batch_shape(operands), self.params
        groups = self.kept_shape(operands) if slots is None else slots
        if self.kernel.summed:
            count = math.prod(groups)
            params["groups"] = Groups(
                jax.core.max_dim(count // devices, 1), math.prod(batch) // count
            )

        def result_type(position: int, core: Core | None) -> jax.ShapeDtypeStruct | None:
            if core and slots and position in self.kernel.summed:
                core = core._replace(dtype=jnp.promote_types(core.dtype, jnp.float32))
            return _batched(groups if position in self.kernel.summed else batch, core)

        results = list(itertools.starmap(result_type, enumerate(self.result_cores(operands))))
        scratch = self.kernel.workspace(*self.operand_cores(operands), **params)
        custom_call = CustomCall(
            target=self.kernel.target,
            results=(*results, *(_batched(groups, core) for core in scratch)),
            in_place=tuple(self.kernel.in_place.items()),
            attributes=tuple(self.kernel.attributes(**params).items()),
            partitioned_rank=partitioned_rank,
        )
        return given(custom_call(*restore(operands, self.present))[: len(results)])

    def on_shards(self, devices: int, has_auto_axes: bool, *operands: jax.Array) -> list[jax.Array]:
        """The kernel on each device's shard, unless XLA chooses shards that do not suit it."""
        batch, kept = self.batch_shape(operands), self.kept_shape(operands)
        ranks = self.batch_ranks(operands)
        # Any even split of a summed axis also splits this many partial sums.
        slots = (*kept, *(math.gcd(length, devices) for length in batch[len(kept) :]))

        def kernel(*operands: jax.Array) -> list[jax.Array]:
            if math.prod(slots) == 1:
                return self.native(*operands)
            native = functools.partial(self.native, devices=devices)
            results = partition.call_on_shards(native, ranks, slots, *operands)
            return self._finish_sums(results, operands)

        limits = [
            (index, axis, slots[axis] if axis < ranks[index] else 1)
            for index, operand in enumerate(operands)
            if self.positions[index] not in self.kernel.gathered
            for axis, length in enumerate(operand.shape)
            if length > 1 and (axis >= ranks[index] or (axis >= len(kept) and length % devices))
        ]
        if has_auto_axes and limits:
            return partition.choose_by_sharding(kernel, self.reference, limits, devices, *operands)
        return kernel(*operands)
