"""Whose a device is."""

from typing import NamedTuple


class Holder(NamedTuple):
    """The labels of `catalogue.HOLDER`. With none set, it is everything outside containers and jobs."""

    namespace: str = ""
    pod: str = ""
    container: str = ""
    slurm_job: str = ""
    user: str = ""
    process: str = ""


class Place(NamedTuple):
    """A device's id, and one of its partitions or "" for all of it."""

    device: str
    partition: str = ""
