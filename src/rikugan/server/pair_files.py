"""A file of pairs that a client sent. Answers given as token ids become text, so they outlast a change of model."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from rikugan.core.errors import ColumnError, FileError
from rikugan.jobs.pair_table import ROLES, PairTable
from rikugan.jobs.records import NAME_THE_ENCODING, require_text_file
from rikugan.methods.causal.answer_ids import as_text, ids_in, require_own_ids
from rikugan.methods.causal.pairs import pair_of
from rikugan.prober import Prober
from rikugan.server.probe_messages import MOST_PAIRS, PairColumns, PairFile, PairSpec

_LOAD_THEIR_MODEL = "Load the file with the model that it was made for. Its answers then become text, for any model."


def pair_file(data: bytes, chosen: PairColumns, model: Callable[[], Prober]) -> PairFile:
    """Raises if the file is no table at all. A problem that other columns might mend is part of the answer."""
    named = {role: column for role in ROLES if (column := getattr(chosen, role)) is not None}
    with tempfile.TemporaryDirectory(prefix="rikugan-") as folder:
        file = Path(folder) / f"pairs{''.join(c for c in Path(chosen.name).suffix if c.isalnum() or c == '.')[:10]}"

        def in_the_page(text: str) -> str:
            return text.replace(str(file), chosen.name).replace(NAME_THE_ENCODING, "")

        file.write_bytes(data)
        try:
            require_text_file(file)
            table = PairTable.read(file, None, named)
        except FileError as error:
            raise FileError(in_the_page(str(error))) from None
    if (count := len(table.records)) > MOST_PAIRS:
        raise FileError(f"{chosen.name} has {count:,} pairs, and the page takes {MOST_PAIRS:,}. Use `rikugan patch`.")
    pairs, notices, problem = list[PairSpec](), table.notices(), None
    try:
        pairs = _pairs(table, chosen, model, notices)
    except FileError as error:
        problem = in_the_page(error.cause if isinstance(error, ColumnError) else str(error))
    return PairFile(
        columns=table.columns,
        roles={role: next(iter(columns), "") for role, columns in table.roles.items()},
        pairs=pairs,
        notices=list(map(in_the_page, notices)),
        problem=problem,
    )


def _pairs(table: PairTable, chosen: PairColumns, model: Callable[[], Prober], notices: list[str]) -> list[PairSpec]:
    rows = table.rows(chosen.answers)
    pairs = [pair_of(row) for row in rows]
    if any(ids_in(row.answer) + ids_in(row.wrong) for row in rows):
        binding = model().binding
        try:
            require_own_ids(binding, pairs)
        except ColumnError as error:
            raise FileError(f"{error.cause} {_LOAD_THEIR_MODEL}") from None
        notices.append(f"Its answers are token ids, spelled out here as {binding.shape.name} reads them.")
        rows = [
            row._replace(**{x: as_text(binding.vocabulary, row.place, getattr(row, x)) for x in ("answer", "wrong")})
            for row in rows
        ]
    specs = []
    for place, *parts in rows:
        try:
            plain = (list(part) if isinstance(part, tuple) else part for part in parts)
            specs.append(PairSpec.model_validate(dict(zip(ROLES, plain, strict=True))))
        except ValidationError:
            raise FileError(f"{place} has a prompt that is neither text, token ids nor chat messages.") from None
    return specs
