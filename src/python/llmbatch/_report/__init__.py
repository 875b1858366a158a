"""One HTML page about a job's output."""

from pathlib import Path

from .._dataset import Dataset
from .._errors import DataError
from .._paths import path_kind
from .._publish import published
from .._token_bytes import Vocabulary
from .figures import gather_figures
from .page import OPENING, render_page


class Report:
    """Making one raises DataError if it cannot be written as asked."""

    def __init__(self, rows: Dataset, model: Path | None, destination: Path) -> None:
        if not _is_free(destination):
            raise DataError(f"{destination} exists and is not a report; name another with -o")
        self._rows, self._destination = rows, destination
        self._notices = []
        try:
            self._vocabulary = Vocabulary.of_job(rows.manifests[0], model)
        except DataError as error:
            if model:
                raise
            self._vocabulary = Vocabulary.of_ids()
            self._notices.append(f"Tokens are shown as ids, unless --model is given: {error}.")

    def write(self) -> list[str]:
        html = render_page(gather_figures(self._rows), self._vocabulary, self._notices)
        with published(self._destination) as draft:
            draft.write_text(html, encoding="utf-8")
        return [*self._notices, f"wrote {self._destination}"]


def _is_free(path: Path) -> bool:
    """An earlier report may be replaced, and so may the empty file that mktemp makes."""
    if (kind := path_kind(path)) != "file":
        return kind == "absent"
    with path.open("rb") as file:
        return file.read(len(OPENING)) in (b"", OPENING.encode())
