"""Rewrites a shader so that it reaches a large buffer through several storage blocks, called pages."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

# As the dialect spells them. A view such as m0_4 shows binding point 0 as vectors of 4 words.
_DECLARATION = re.compile(r"layout\(std430, binding = (\d+)\) (.*?)buffer .* m\d+_(\d)\[\]; \};\n")
_ELEMENT = r"\b(m\d+_\d)\[((?:[^][]|\[\d+\])+)\]"
_TYPES = {1: "uint", 2: "uvec2", 4: "uvec4"}


def paged(source: str, pages: Mapping[int, Sequence[int]], page_bytes: int) -> str:
    """`pages` has, for each binding point of the source, those that show its memory one after another."""
    widths, qualifiers = defaultdict(list), {}
    for point, qualifier, width in _DECLARATION.findall(source):
        widths[int(point)].append(int(width))
        qualifiers[int(point)] = qualifier
    head, main, body = _DECLARATION.sub("", source).partition("void main()")
    body = re.sub(rf"(atomicAnd|atomicOr)\({_ELEMENT}", r"\1_\2(\3", body)
    body = re.sub(rf"{_ELEMENT} = ([^;]+);", r"put_\1(\2, \3);", body)
    body = re.sub(_ELEMENT, r"get_\1(\2)", body)
    for point, (narrowest, *wider) in ((point, sorted(found)) for point, found in widths.items()):
        lines = [*_accessors(point, narrowest, qualifiers[point], pages[point], page_bytes)]
        for width in wider:  # these would take blocks of their own
            lines += _composed(point, narrowest, width, "readonly" not in qualifiers[point])
        head += "\n".join(lines) + "\n"
    return head + main + body


def _accessors(
    point: int, width: int, qualifier: str, pages: Sequence[int], page_bytes: int
) -> Iterator[str]:
    view, kind, length = f"m{point}_{width}", _TYPES[width], page_bytes // (4 * width)

    def on_its_page(statement: str) -> str:
        cases = [statement.format(f"page{page}[at - {n * length}]") for n, page in enumerate(pages)]
        earlier = (f"if (at < {n * length}) {case} else " for n, case in enumerate(cases[:-1], 1))
        return f"{{ {''.join(earlier)}{cases[-1]} }}"

    for page in pages:
        yield f"layout(std430, binding = {page}) {qualifier}buffer block{page} {{ {kind} page{page}[]; }};"
    yield f"{kind} get_{view}(int at) {on_its_page('return {};')}"
    if "readonly" not in qualifier:
        yield f"void put_{view}(int at, {kind} value) {on_its_page('{} = value;')}"
        for atomic in ("atomicAnd", "atomicOr") if width == 1 else ():
            yield f"void {atomic}_{view}(int at, uint value) {on_its_page(atomic + '({}, value);')}"


def _composed(point: int, narrow: int, width: int, is_written: bool) -> Iterator[str]:
    view, part, kind, count = f"m{point}_{width}", f"m{point}_{narrow}", _TYPES[width], width // narrow
    gets = ", ".join(f"get_{part}(at * {count} + {n})" for n in range(count))
    yield f"{kind} get_{view}(int at) {{ return {kind}({gets}); }}"
    if is_written:
        puts = (
            f"put_{part}(at * {count} + {n}, value.{'xyzw'[n * narrow :][:narrow]});" for n in range(count)
        )
        yield f"void put_{view}(int at, {kind} value) {{ {' '.join(puts)} }}"
