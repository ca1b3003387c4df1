"""Each file format as a stream of Arrow tables. The format is told from the content."""

import re
from collections.abc import Iterable
from itertools import islice

from sdstream.errors import InputError
from sdstream_cli.files.formats.base import Format, filled_lines, fold
from sdstream_cli.files.formats.benchmarks import Arff, Libsvm
from sdstream_cli.files.formats.heading import HEAD_ROWS
from sdstream_cli.files.formats.objects import JsonArray, JsonLines
from sdstream_cli.files.formats.parquet import Parquet
from sdstream_cli.files.formats.separated import Separated
from sdstream_cli.files.formats.workbook import Workbook
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.storage import Storage

OPENING_CHARACTERS = 4096
# Below a comment it is not JSON, but JSON's reader then has the message that helps.
JSON_ARRAY = re.compile(r"\s*((//|#|```).*\s+)*\[\s*([{[]|\]\s*$)")
LIBSVM_LINE = re.compile(r"\s*[-+.\deE]+(\s+(qid|\d+):[-+.\deE]+)*\s*")


def open_format(storage: Storage, options: FileOptions, features: Iterable[str]) -> Format:
    """The names in the options, and a model's `features`, help to find a header among titles."""
    known = {fold(name) for name in (*options.roles(), *features)}
    if options.sheet and not storage.is_workbook:
        raise InputError("is not a workbook, so it has no --sheet")
    if storage.is_parquet:
        return Parquet(storage)
    if storage.is_workbook:
        return Workbook(storage, options, known)
    with storage.text() as text:
        opening = text.read(OPENING_CHARACTERS)
    if JSON_ARRAY.match(opening):
        return JsonArray(storage)
    head = [line for _, line in islice(filled_lines(storage), HEAD_ROWS)]
    if not head:
        raise InputError("is empty")
    if head[0].strip() == "{":
        raise InputError(
            "is one JSON object of many lines; give an array of objects, or one object a line, "
            "as `jq -c '.rows[]'` writes them"
        )
    if any(re.match(r'\s*\{\s*"', line) for line in head[:2]) or head[0].strip() == "{}":
        return JsonLines(storage)
    statements = (line.strip() for _, line in filled_lines(storage))
    if next((s for s in statements if s[0] != "%"), "").lower().startswith("@relation"):
        return Arff(storage)
    bare = [data for line in head if (data := line.partition("#")[0].strip())]
    if all(map(LIBSVM_LINE.fullmatch, bare)) and any(":" in line for line in bare):
        return Libsvm(storage, options.target or "label", known)
    return Separated(storage, head, options, known)
