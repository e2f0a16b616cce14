"""SQLite journal of pending embeddings, which survives a killed process or a full disk."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS rows (path TEXT PRIMARY KEY, fingerprint TEXT, embedding BLOB);
    CREATE TABLE IF NOT EXISTS earlier (position INTEGER PRIMARY KEY, cells TEXT);
"""


class Journal:
    """Table `rows` has embeddings by key; `earlier` has the previous output's text columns."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database, self.last_commit_time = database, time.monotonic()

    def add_embedding(
        self, key: str, fingerprint: str, embedding: np.ndarray, replace: bool = True
    ) -> None:
        statement = f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO rows VALUES (?, ?, ?)"
        self.database.execute(statement, (key, fingerprint, embedding.astype("<f4").tobytes()))
        if time.monotonic() - self.last_commit_time > 1:
            self.commit_rows()

    def add_embeddings(self, hashes: Iterable[str], embeddings: np.ndarray) -> None:
        """Add rows whose key is the hash of their content, unless they are there."""
        rows = zip(hashes, map(bytes, embeddings.astype("<f4")), strict=True)
        self.database.executemany("INSERT OR IGNORE INTO rows VALUES (?, '', ?)", rows)

    def commit_rows(self) -> None:
        self.database.commit()
        self.last_commit_time = time.monotonic()

    def find_row_id(self, key: str) -> int | None:
        """Return a number that increases in the order of insertion, or None if `key` is absent."""
        row = self.database.execute("SELECT rowid FROM rows WHERE path = ?", (key,)).fetchone()
        return row and row[0]

    def get_last_row_id(self) -> int:
        return self.database.execute("SELECT max(rowid) FROM rows").fetchone()[0] or 0

    def get_fingerprints(self) -> dict[str, str]:
        return dict(self.database.execute("SELECT path, fingerprint FROM rows"))

    def get_embedding(self, key: str) -> np.ndarray:
        cursor = self.database.execute("SELECT embedding FROM rows WHERE path = ?", (key,))
        return np.frombuffer(cursor.fetchone()[0], "<f4")

    def save_previous_rows(self, rows: list[dict[str, str | None]]) -> None:
        self.database.execute("DELETE FROM earlier")
        serialized_rows = ((json.dumps(row),) for row in rows)
        self.database.executemany("INSERT INTO earlier (cells) VALUES (?)", serialized_rows)
        self.database.commit()

    def load_previous_rows(self) -> list[dict[str, str | None]]:
        cursor = self.database.execute("SELECT cells FROM earlier ORDER BY position")
        return [json.loads(serialized_row) for (serialized_row,) in cursor]


@contextmanager
def open_journal(directory: Path, rank: int) -> Iterator[Journal]:
    path = directory / f"{rank}.sqlite"
    try:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(_SCHEMA)
            try:
                yield Journal(database)
            finally:
                database.commit()
    except sqlite3.Error as error:
        raise OSError(f"cannot write {path}: {error}. Run the same command to continue") from None


@contextmanager
def open_merged_journal(directory: Path) -> Iterator[Journal]:
    """Open the journal of rank 0, after moving the rows of all other ranks into it."""
    with open_journal(directory, 0) as journal:
        execute = journal.database.execute
        for path in sorted(directory.glob("[1-9]*.sqlite")):
            execute("ATTACH ? AS other", (str(path),))
            if execute("SELECT 1 FROM other.sqlite_master WHERE name = 'rows'").fetchall():
                execute("INSERT OR REPLACE INTO rows SELECT * FROM other.rows")
            journal.database.commit()
            execute("DETACH other")
            path.unlink()
        yield journal
