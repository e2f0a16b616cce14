"""TensorBoard's event files."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import SupportsFloat

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fx.runtime.files import atomic_transaction, remove_file, translate_disk_full_error


def find_event_files(directory: Path, writer_name: str) -> list[Path]:
    """Return the files in `directory` that an `EventWriter` named `writer_name` wrote."""
    return sorted(directory.glob(f"events.out.tfevents.*.fx-{writer_name}"))


@contextmanager
def replace_events(directory: Path, writer_name: str) -> Iterator["EventWriter"]:
    """Yield a new writer, and delete the old files of `writer_name` if the block succeeds."""
    old_files = find_event_files(directory, writer_name)
    yield EventWriter(directory, writer_name)
    with atomic_transaction():
        for path in old_files:
            remove_file(path)


class EventWriter:
    """A synchronous writer of a new event file in `directory`, suffixed with `writer_name`.

    torch's `SummaryWriter` puts the hostname in the file name, and writes on a background thread,
    where callers cannot catch a disk-full error.
    """

    def __init__(self, directory: Path, writer_name: str) -> None:
        unique_id = f"{time.time():.6f}.{uuid.uuid4().hex[:8]}"  # TensorBoard sorts by name
        self.path = directory / f"events.out.tfevents.{unique_id}.fx-{writer_name}"
        self._append_event(file_version="brain.Event:2")

    def purge_from_step(self, step: int) -> None:
        """Make TensorBoard discard events from `step` on in this directory's older files."""
        for _ in range(2):  # TensorBoard ignores the first START event of a run when purging.
            self._append_event(step=step, session_log=SessionLog(status=SessionLog.START))

    def add_summary(self, summary: Summary, step: int = 0) -> None:
        self._append_event(summary=summary, step=step)

    def add_scalar(self, tag: str, value: SupportsFloat, step: int = 0) -> None:
        self.add_summary(Summary(value=[{"tag": tag, "simple_value": float(value)}]), step)

    def add_image(self, tag: str, pixels: np.ndarray, step: int = 0) -> None:
        """Log uint8 `pixels` of shape (height, width, channels)."""
        from torch.utils.tensorboard.summary import image

        self.add_summary(image(tag, pixels, dataformats="HWC"), step)

    def _append_event(self, **fields: object) -> None:
        with translate_disk_full_error(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
