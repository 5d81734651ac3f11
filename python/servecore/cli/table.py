"""Prints a table in aligned columns."""


def print_table(rows: list[list[str]], *, left: int) -> None:
    """Column number `left` is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[left] = row[left].ljust(widths[left])
        print("  ".join(cells).rstrip())
