"""One data set that a folder holds in two formats, under names that do not tell."""

from collections.abc import Hashable, Iterator

import xxhash

from megatrain_cli.data.row_errors import SuspectData
from megatrain_cli.data.sources.splits import CHOOSE_FILES, format_suffixes, some

_ROWS_COMPARED = 10


class FileOpenings:
    """Compares the tokens of files' first rows, which are the same in any format and layout."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[Hashable, str], list[int]] = {}

    def note(self, source: Hashable, file: str, input_ids: bytes) -> None:
        """Only the files of one `source` are compared, since a list of entries is the user's own choice."""
        hashes = self._hashes.setdefault((source, file), [])
        if len(hashes) < _ROWS_COMPARED:
            hashes.append(xxhash.xxh3_64_intdigest(input_ids))

    def doubts(self) -> Iterator[SuspectData]:
        alike: dict[Hashable, list[str]] = {}
        for (source, file), hashes in self._hashes.items():
            alike.setdefault((source, *hashes), []).append(file)
        for files in alike.values():
            if len(set(map(format_suffixes, files))) > 1:
                text = f"These files open with the same rows, so they seem to be copies of one set: {some(files)}."
                yield SuspectData(text, kind="mixed_files", advice=CHOOSE_FILES)
