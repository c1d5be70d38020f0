"""The file formats of `tallyboard export`."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from tallyboard._cli.export_shapes import Batch, Column, Sheet
from tallyboard._reading.names import escaped
from tallyboard._reading.table import objects

# A spreadsheet runs these as formulas. The apostrophe is listed so that no two names become one.
_FORMULA = re.compile(r" *[=+\-@']")
# It turns these into numbers, dates and truth values.
_NOT_TEXT = re.compile(r"(?=.*\d)[\d .,:/%$()e+-]+|true|false", re.I)
# What writing a row group may take besides the data. Arrow's allocator maps 32 MiB at a time.
_PARQUET_BYTES, _PARQUET_BYTES_A_COLUMN = 96 << 20, 4096


def _write_csv(sheet: Sheet, out: BinaryIO) -> None:
    as_text, width = functools.cache(_csv_text), len(sheet.types)

    def line(cells: Sequence[str], columns: Sequence[int]) -> str:
        gaps = zip(cells, columns, [0, *columns], strict=False)
        text = "".join(["," * (column - before) + cell for cell, column, before in gaps])
        return f"{text}{',' * (width - 1 - columns[-1])}\n"

    def convert(_: int, values: Any) -> list[str]:
        if values.dtype.kind in "if":
            return list(map(repr, values.tolist()))
        return list(map(as_text if isinstance(values[0], str) else repr, values.tolist()))

    out.write(line(list(map(_csv_text, sheet.types)), range(width)).encode())
    for batch in sheet.batches:
        rows, columns = _rows(batch, convert)
        if sum(len(column.values) for column in batch.columns.values()) == width * batch.size:
            out.write("".join([f"{','.join(cells)}\n" for cells in rows]).encode())
        else:  # A line at a time, because the commas can take far more memory than the values.
            out.writelines(map(str.encode, map(line, rows, columns)))


def _csv_text(text: str) -> str:
    text = escaped(text)
    if _NOT_TEXT.fullmatch(text) or _FORMULA.match(text):
        text = f"'{text}"
    # Some locales split at a semicolon.
    return '"' + text.replace('"', '""') + '"' if re.search('[",;]', text) else text


def _write_json_lines(sheet: Sheet, out: BinaryIO) -> None:
    quoted = functools.lru_cache(None, typed=True)(json.dumps)
    keys = [f"{json.dumps(heading)}:" for heading in sheet.types]

    def convert(column: int, values: Any) -> list[str]:
        key, items = keys[column], values.tolist()
        if isinstance(items[0], float):  # JSON has no NaN and no infinity.
            return [key + (repr(item) if math.isfinite(item) else "null") for item in items]
        return [key + text for text in map(repr if values.dtype.kind == "i" else quoted, items)]

    for batch in sheet.batches:
        rows, _ = _rows(batch, convert)
        out.write("".join([f"{{{','.join(row)}}}\n" for row in rows]).encode())


def _rows(
    batch: Batch, convert: Callable[[int, Any], list[str]]
) -> tuple[Iterator[Sequence[str]], Iterator[Sequence[int]]]:
    """For each row, the text of each cell that has a value, and the numbers of their columns."""
    texts = [convert(number, column.values) for number, column in batch.columns.items()]
    if all(len(cells) == batch.size for cells in texts):
        return zip(*texts, strict=True), itertools.repeat(list(batch.columns))
    every_row = np.arange(batch.size)
    row_of = np.concatenate(
        [every_row if c.rows is None else c.rows for c in batch.columns.values()]
    )
    order = np.argsort(row_of, kind="stable")
    cells = objects(list(itertools.chain.from_iterable(texts)))[order].tolist()
    columns = np.repeat(list(batch.columns), list(map(len, texts)))[order].tolist()
    rows = [
        slice(*ends) for ends in itertools.pairwise([0, *np.bincount(row_of).cumsum().tolist()])
    ]
    return (cells[row] for row in rows), (columns[row] for row in rows)


def require_pyarrow() -> None:
    """Fails before the reading starts, if Parquet cannot be written."""
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError as error:
        raise ImportError(f"Parquet needs pyarrow: pip install pyarrow ({error})") from error


def _write_parquet(sheet: Sheet, out: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    in_arrow = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    schema = pa.schema([(heading, in_arrow[kind]) for heading, kind in sheet.types.items()])
    kinds, nulls = schema.types, functools.cache(pa.nulls)

    def array(kind: Any, size: int, column: Column | None) -> Any:
        if column is None:
            return nulls(size, kind)
        if column.rows is None:
            return pa.array(column.values, kind)
        values, absent = np.zeros(size, column.values.dtype), np.ones(size, bool)
        values[column.rows], absent[column.rows] = column.values, False
        return pa.array(values, kind, mask=absent)

    def require_room(size: int) -> None:
        """Parquet's encoder can abort the process when memory runs out, so numpy asks first."""
        np.empty(_PARQUET_BYTES + _PARQUET_BYTES_A_COLUMN * len(kinds) + 2 * size, np.uint8)

    require_room(0)
    with pyarrow.parquet.ParquetWriter(out, schema) as writer:
        for size, columns in sheet.batches:
            arrays = [array(kind, size, columns.get(number)) for number, kind in enumerate(kinds)]
            table = pa.Table.from_arrays(arrays, schema=schema)
            require_room(table.get_total_buffer_size())
            writer.write_table(table)


WRITERS = {"csv": _write_csv, "jsonl": _write_json_lines, "parquet": _write_parquet}
