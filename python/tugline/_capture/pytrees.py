"""Takes the tensors out of what a function returns, and puts others in their place."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private import TreeSpec, tree_flatten, tree_leaves, tree_unflatten


@dataclass
class OutputTree:
    structure: TreeSpec
    # The class stands where a tensor belongs.
    leaves: list[Any]

    @classmethod
    def of(cls, returned: Any) -> tuple["OutputTree", list[Tensor]]:
        leaves, structure = tree_flatten(returned)
        for leaf in leaves:
            if not isinstance(leaf, Tensor | int | float | str | None):
                raise UnsupportedError(
                    f"fn returns a {type(leaf).__name__}; return only tensors, in any nest of "
                    "tuples, lists and dicts"
                )
        marked = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return cls(structure, marked), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def around(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
