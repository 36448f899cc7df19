"""How a Program was made. It pickles as this, and is made again for the machine that receives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from kernlet.core.errors import ModelError

if TYPE_CHECKING:
    from kernlet.api.program import Program


class Recipe(NamedTuple):
    make: Callable[..., Program]  # `load` or `configure`
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    digest: str  # of the weights, since a file or a captured array may have changed meanwhile

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = tuple(bytes(one) if isinstance(one, memoryview) else one for one in self.arguments)
        return Recipe, tuple(self._replace(arguments=arguments))

    def follow(self) -> Program:
        program = self.make(*self.arguments, **self.keywords)
        if program.recipe is None or program.recipe.digest != self.digest:
            source = self.arguments[0]
            raise ModelError(
                f"got other weights from {getattr(source, '__name__', source)} than the pickled Program "
                "had, expected the same"
            )
        return program
