"""What a `Writer` or `WritePool` leaves in an output, besides its segments."""

from typing import Any

from .record import Record


class RankState(Record):
    """How far one rank of one name has come. Writing it commits the rank's segments."""

    name: str
    rank: int
    world_size: int
    # Rises each time that the name is opened anew with `overwrite`, so it is 0 only without.
    generation: int
    # The keys of the job that decide what is stored.
    settings: dict[str, Any]
    # Ranks and names with one scope share their columns' types and their codecs.
    scope: str
    # New each time that the rank is opened. The names of the segments then made start with it.
    token: str
    segments: tuple[str, ...] = ()
    # The rows that the segments were made of, before `explode` and the filters.
    rows: int = 0
    # The batches that `write` refused before the last of those rows, and the rows in them.
    refused_batches: int = 0
    refused_rows: int = 0
    is_closed: bool = False

    @property
    def is_blank(self) -> bool:
        return not (self.rows or self.is_closed)


class WrittenPool(Record):
    """A build's `writers` file, from which the next name to close goes on."""

    settings: dict[str, Any]
    scope: str
    # Of the rows as they are written, before `explode`: an Arrow IPC message, in base 64.
    written_schema: str
    # By name.
    segments: dict[str, tuple[str, ...]]
