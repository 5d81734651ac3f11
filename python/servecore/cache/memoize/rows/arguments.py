"""Finds the arguments of a call that are split into rows."""

from typing import Any

from servecore import _core
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.rows.columns import as_column, take
from servecore.cache.memoize.rows.layout import read_layout

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_KEYWORD_ONLY = 1 << 30  # a position that no call reaches


class RowArguments:
    """The arguments of one function that are split into rows, unless their value is None."""

    def __init__(self, site: CallSite, names: tuple[str, ...], mask: str | None) -> None:
        self._site, self._mask, self._positional_count = site, mask, site.spec.positional
        parameters = site.spec.parameters
        positions = {p.name: index for index, p in enumerate(parameters[: site.spec.positional])}
        defaults = {p.name: p.default for p in parameters if p.has_default and not p.opaque_default}
        self._undeclared = set(names) - {p.name for p in parameters}
        self._split_parameters = [
            (name, positions.get(name, _KEYWORD_ONLY), defaults.get(name)) for name in names
        ]

    def look_up(self, args: Args, kwargs: Kwargs) -> _core.RowBatch:
        """Split a call into rows, and look each row up in the cache."""
        columns: list[tuple[str, Any]] = []
        kinds: list[object] = []
        mask = None
        for name, position, default in self._split_parameters:
            value = args[position] if position < len(args) else kwargs.get(name, default)
            if value is None:
                if (
                    name in self._undeclared
                    and name not in kwargs
                    and len(args) > self._positional_count
                ):
                    raise TypeError(
                        f"cannot tell which argument of {self._site.spec.name} is {name}, since it "
                        "takes *args. Pass it by keyword."
                    )
                kinds.append(None)
                continue
            if (column := as_column(name, value)) is None:
                raise TypeError(
                    f"cannot split {name} into rows: it is {type(value).__name__}, and not a "
                    "list, a tuple, an array or a tensor"
                )
            if name == self._mask:
                mask = len(columns)
            kinds.append(column[0])
            columns.append((name, column[1]))
        if not columns:
            names = ", ".join(name for name, _, _ in self._split_parameters)
            raise TypeError(f"{self._site.spec.name} needs rows in one of its arguments: {names}")
        return _core.RowBatch(self._site, args, kwargs, columns, kinds, mask, read_layout)

    def select(self, args: Args, kwargs: Kwargs, rows: list[int]) -> tuple[list[Any], Kwargs]:
        """Return the call's arguments for only these rows."""
        fewer_args, fewer_kwargs = list(args), dict(kwargs)
        for name, position, default in self._split_parameters:
            if position < len(args):
                if args[position] is not None:
                    fewer_args[position] = take(args[position], rows)
            elif (value := kwargs.get(name, default)) is not None:
                fewer_kwargs[name] = take(value, rows)
        return fewer_args, fewer_kwargs
