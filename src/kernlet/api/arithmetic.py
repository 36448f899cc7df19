"""Python's operators, for everything that stands for a tensor."""

from __future__ import annotations

from typing import Any


def _method(name: str, swap: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        import kernlet

        return getattr(kernlet, name)(*(operands[::-1] if swap else operands))

    return method


class Arithmetic:
    __array_ufunc__ = None  # makes `array + tensor` come here too

    __add__, __radd__ = _method("add"), _method("add", swap=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", swap=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", swap=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", swap=True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", swap=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", swap=True)
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __hash__ = object.__hash__
    __neg__, __abs__ = _method("negative"), _method("abs")
