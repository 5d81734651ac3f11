"""Finds the arguments of a call that are split into rows."""

import contextlib
import copy
from collections.abc import Callable, Hashable
from functools import partial
from operator import itemgetter
from typing import Any

from servecore import _core
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.rows import containers
from servecore.cache.memoize.rows.columns import Columns, as_column, join, take
from servecore.cache.memoize.rows.containers import transformers
from servecore.cache.memoize.rows.index import common_index
from servecore.cache.memoize.rows.layout import read_layout
from servecore.values import cuda_streams, gpu
from servecore.values.codec import UnsupportedValue, qualified_name

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_KEYWORD_ONLY = 1 << 30  # a position that no call reaches


class RowArguments:
    """The arguments of one function that are split into rows, unless their value is None."""

    def __init__(self, site: CallSite, key: Callable[..., Any] | None) -> None:
        names, mask = site.spec.rows or ((), None)
        self._site, self._names, self._mask, self._key = site, names, mask, key
        parameters = site.spec.parameters
        positions = {p.name: index for index, p in enumerate(parameters[: site.spec.positional])}
        defaults = {p.name: p.default for p in parameters if p.has_default and not p.opaque_default}
        self._undeclared = set(names) - {p.name for p in parameters}
        self._split_parameters = [
            (name, positions.get(name, _KEYWORD_ONLY), defaults.get(name)) for name in names
        ]

    def look_up(self, args: Args, kwargs: Kwargs) -> _core.RowBatch:
        """Split a call into rows, and look each row up in the cache."""
        columns, kinds, mask, read = self._split(args, kwargs)
        return _core.RowBatch(self._site, args, kwargs, columns, kinds, mask, read)

    def digest(self, args: Args, kwargs: Kwargs) -> int:
        """Hash all that is in the keys of a call's rows."""
        columns, kinds, _, _ = self._split(args, kwargs)
        return _core.digest_rows(self._site, args, kwargs, columns, kinds)

    def index(self, args: Args, kwargs: Kwargs) -> Any:
        """Return the index of the call's pandas arguments, or None."""
        return common_index(self._values(args, kwargs))

    def select(self, args: Args, kwargs: Kwargs, rows: list[int] | None) -> tuple[Args, Kwargs]:
        """Return the function's arguments for these rows, or for all of them."""
        return self._substitute(args, kwargs, lambda _, value: _take(value, rows))

    def copy(self, args: Args, kwargs: Kwargs, rows: list[int]) -> tuple[Args, Kwargs]:
        """Like `select`, and copies a list's items too, unless only `key=` understands them."""

        def copied(_: str, value: Any) -> Any:
            taken = _take(value, rows)
            if self._key is None and type(taken) in (list, tuple):
                copies: dict[int, Any] = {}
                with contextlib.suppress(TypeError, RuntimeError):  # as for a class with a lock
                    taken = copy.deepcopy(taken, copies)
                if cuda_streams.are_in_use():
                    gpu.wait_for(copies.values())
            return taken

        return self._substitute(args, kwargs, copied)

    def join(self, calls: list[tuple[Args, Kwargs]]) -> tuple[Args, Kwargs]:
        """Return the first call's arguments, with the rows of all. Requires: equal groups."""
        values = [dict(self._values(*call)) for call in calls]

        def joined(name: str, first: Any) -> Any:
            library = containers.library_of(first)
            return (containers.file_for(library).join if library else join)(
                [v[name] for v in values]
            )

        return self._substitute(*calls[0], joined)

    def group(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Return a value that is equal for calls whose rows can be joined in one call."""
        site, shapes = self._site, []
        for name, value in self._values(args, kwargs):
            columns: Columns = []
            if column := as_column(name, value):
                kind, columns = column[0], [(name, column[1])]
            else:
                try:
                    kind = _add_container(name, value, columns, self._mask)
                except TypeError:  # only `key=` can hash it
                    return object()
            shapes.append((name, kind, [_row_type(column) for _, column in columns]))
        shared: list[Hashable] = [site.digest(args, kwargs), site.cache.key(shapes, model="")]
        if self._key is not None:  # the digest then has none of the arguments
            shared += [(name, self._identify(value)) for name, value in self._others(args, kwargs)]
        return tuple(shared)

    def lengths(
        self, args: Args, kwargs: Kwargs, rows: list[int], length: Callable[[Any], float]
    ) -> list[float]:
        """Measure these rows of the first split argument."""
        value = self._values(args, kwargs)[0][1]
        if transformers.supports(value):
            return [length({name: entry[row] for name, entry in value.items()}) for row in rows]
        if containers.library_of(value):
            return [length(_take(value, [row])) for row in rows]
        return [length(value[row]) for row in rows]

    def _substitute(
        self, args: Args, kwargs: Kwargs, replacement: Callable[[str, Any], Any]
    ) -> tuple[Args, Kwargs]:
        """Return the arguments, with `replacement(name, value)` in place of each split one."""
        new_args, new_kwargs = list(args), dict(kwargs)
        for name, position, default in self._split_parameters:
            value = args[position] if position < len(args) else kwargs.get(name, default)
            if value is None:
                continue
            replaced = replacement(name, value)
            if position < len(args):
                new_args[position] = replaced
            elif replaced is not value:
                new_kwargs[name] = replaced
        return tuple(new_args), new_kwargs

    def _others(self, args: Args, kwargs: Kwargs) -> list[tuple[str, Any]]:
        """Return the arguments that are neither split nor ignored, with their names."""
        spec = self._site.spec
        names = [parameter.name for parameter in spec.parameters[: spec.positional]]
        given = [*zip(names, args, strict=False), *kwargs.items(), ("*", args[len(names) :])]
        return sorted((pair for pair in given if pair[0] not in spec.ignore), key=itemgetter(0))

    def _identify(self, value: Any) -> Hashable:
        try:
            return self._site.cache.key([value], model="")
        except (TypeError, ValueError):
            return id(value)

    def _split(self, args: Args, kwargs: Kwargs) -> tuple[Columns, Any, int | None, Any]:
        """Return the columns, their kinds, the mask's position, and the reader of layouts."""
        columns: Columns = []
        kinds: list[object] = []
        mask = None
        plain = True  # whether each argument is one column
        for name, position, default in self._split_parameters:
            value = args[position] if position < len(args) else kwargs.get(name, default)
            if value is None:
                self._check_absent(name, args, kwargs)
                kinds.append(None)
            elif self._key is not None and name != self._mask:
                kinds.append(qualified_name(type(value)))
                plain = False
            elif column := as_column(name, value):
                if name == self._mask:
                    mask = len(columns)
                kinds.append(column[0])
                columns.append((name, column[1]))
            else:
                kinds.append(_add_container(name, value, columns, self._mask))
                plain = False
        if plain and columns and (self._mask is None or mask is not None):
            return columns, kinds, mask, read_layout

        if not (values := self._values(args, kwargs)):
            raise TypeError(
                f"{self._site.spec.name} needs rows in one of its arguments: "
                f"{', '.join(self._names)}. Its parameters are "
                f"{[parameter.name for parameter in self._site.spec.parameters]}."
            )
        if self._key is not None:
            kinds.append(self._add_keys(self._key(*args, **kwargs), values, columns))
        if self._mask is not None and mask is None:
            mask = self._find_mask(self._mask, values, columns)
        return columns, kinds, mask, partial(read_layout, index=common_index(values))

    def _values(self, args: Args, kwargs: Kwargs) -> list[tuple[str, Any]]:
        values = [
            (name, args[position] if position < len(args) else kwargs.get(name, default))
            for name, position, default in self._split_parameters
        ]
        return [(name, value) for name, value in values if value is not None]

    def _check_absent(self, name: str, args: Args, kwargs: Kwargs) -> None:
        spec = self._site.spec
        if name not in self._undeclared or name in kwargs or len(args) <= spec.positional:
            return
        if name != self._mask or not any(map(transformers.supports, args)):
            raise TypeError(
                f"cannot tell which argument of {spec.name} is {name}, since it takes *args. "
                "Pass it by keyword."
            )

    def _add_keys(self, keys: Any, values: list[tuple[str, Any]], columns: Columns) -> Any:
        """Add the columns of what `key=` returned, and return its kind."""
        name = "key(...)"
        if column := as_column(name, keys):
            columns.append((name, column[1]))
        kind = column[0] if column else _add_container(name, keys, columns, None)
        count = _row_count(name, keys)
        for argument, value in values:
            if (rows := _row_count(argument, value)) != count:
                raise ValueError(
                    f"key= must return one tree for each row, but it returned {count}, and "
                    f"{argument} has {rows} rows"
                )
            if transformers.supports(value) and self._mask in value:  # for its padded length
                mask = type(value)({self._mask: value[self._mask]})
                _add_container(argument, mask, columns, self._mask)
        return kind

    def _find_mask(self, mask: str, values: list[tuple[str, Any]], columns: Columns) -> int | None:
        """Return the position in `columns` of the BatchEncoding's entry that is the mask."""
        for name, value in values:
            if transformers.supports(value) and mask in value:
                position = [path for path, _ in columns].index(transformers.entry_path(name, mask))
                return None if type(columns[position][1]) is list else position  # not padded
        if mask not in self._names:
            raise ValueError(
                f"mask names {mask!r}, which is neither an entry of a BatchEncoding in this call "
                f"nor one of the parameters of {self._site.spec.name}: "
                f"{[parameter.name for parameter in self._site.spec.parameters]}"
            )
        return None


def _take(value: Any, rows: list[int] | None) -> Any:
    library = containers.library_of(value)
    return (containers.file_for(library).take if library else take)(value, rows)


def _row_type(column: Any) -> Any:
    """Describe what all of a tensor's rows have in common. A list's need have nothing."""
    if not hasattr(column, "shape"):
        return None
    device = getattr(column, "device", "")
    return qualified_name(type(column)), str(column.dtype), tuple(column.shape[1:]), str(device)


def _add_container(name: str, value: Any, columns: Columns, mask: str | None) -> Any:
    """Add a container's columns, and return its kind."""
    library = _library_of(name, value)
    options = (mask,) if library == "transformers" else ()
    try:
        kind, found = containers.file_for(library).for_key(name, value, *options)
    except (UnsupportedValue, TypeError) as refusal:
        raise TypeError(f"cannot cache {name}: {refusal}") from None
    columns += found
    return library, kind


def _row_count(name: str, value: Any) -> int:
    if type(value) in (list, tuple) or as_column(name, value):
        return len(value)
    count: int = containers.file_for(_library_of(name, value)).row_count(value)
    return count


def _library_of(name: str, value: Any) -> str:
    if library := containers.library_of(value):
        return library
    raise TypeError(
        f"cannot split {name} into rows: it is {type(value).__name__}, and not a list, a tuple, an "
        "array, a tensor, a frame, a series, Arrow data, a CSR matrix or a BatchEncoding"
    )
