"""NVML's answers as files: `capture` writes them, and a capture or the demo is read through them.

`accel-capture/nvml/<device id>/answers.json` maps each question to its last answer. docs/reference/formats.md
has the format.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import pynvml as nvml

from exporter.backends.nvidia.library import FieldKey, Handle
from exporter.linux.files import Files
from exporter.linux.recording import OWN_FOLDER, RecordingFiles
from exporter.model.device import DeviceError, State

FOLDER, FILE = f"{OWN_FOLDER}/nvml", "answers.json"
# Who uses a GPU is nobody else's business.
_NOT_RECORDED = "Process"


def _question(function: Callable[..., Any], arguments: Sequence[int]) -> str:
    return " ".join((function.__name__, *map(str, arguments)))


class RecordingHandle:
    """Passes each call on, and notes its answer or its error."""

    def __init__(self, real: Handle, answers: dict[str, Any] | None = None, prefix: str = "") -> None:
        self._real = real
        self._answers = {} if answers is None else answers
        self._prefix = prefix

    def save(self, root: RecordingFiles, device_id: str) -> None:
        root.add(f"{FOLDER}/{device_id}/{FILE}", json.dumps(self._answers, indent=1, sort_keys=True).encode())

    def ask(self, function: Callable[..., Any], *arguments: int) -> Any:
        if _NOT_RECORDED in function.__name__:
            return self._real.ask(function, *arguments)
        return self._note(_question(function, arguments), lambda: self._real.ask(function, *arguments))

    def fields(self, keys: tuple[FieldKey, ...]) -> list[tuple[int, int, float]]:
        answers = self._real.fields(keys)
        for (field, scope), (result, kind, value) in zip(keys, answers, strict=True):
            self._answers[f"{self._prefix}field {field} {scope}"] = (
                {"error": result} if result else [kind, value]
            )
        return answers

    def profile(self, instance: int | None, ids: Sequence[int]) -> dict[int, float]:
        figures: dict[int, float] = self._note(_gpm(instance), lambda: self._real.profile(instance, ids))
        return figures

    def xids(self) -> list[int]:
        codes = self._real.xids()
        self._answers.setdefault("xids", []).extend(codes)
        return codes

    def mig_device(self, index: int) -> Handle:
        return RecordingHandle(self._real.mig_device(index), self._answers, f"mig {index} ")

    def free_profiles(self) -> None:
        self._real.free_profiles()

    def close(self) -> None:
        self._real.close()

    def _note(self, question: str, call: Callable[[], Any]) -> Any:
        try:
            answer = call()
        except nvml.NVMLError as error:
            self._answers[self._prefix + question] = {"error": error.value}
            raise
        self._answers[self._prefix + question] = _plain(answer)
        return answer


def _gpm(instance: int | None) -> str:
    return "gpm" if instance is None else f"gpm {instance}"


def _plain(answer: Any) -> Any:
    """Of a struct, the numbers and the text. That leaves out arrays, such as the fabric's UUID."""
    if isinstance(answer, ctypes.Structure):
        members = {name: getattr(answer, name) for name, *_ in answer._fields_}
        return {name: value for name, value in members.items() if isinstance(value, int | float | str)}
    return vars(answer) if isinstance(answer, SimpleNamespace) else answer


def _structs(answer: Any) -> Any:
    if isinstance(answer, list):
        return [_structs(item) for item in answer]
    return SimpleNamespace(**answer) if isinstance(answer, dict) else answer


class ReplayLibrary:
    def __init__(self, root: Files) -> None:
        self._folder = root / FOLDER

    def count(self) -> int:
        return len(self._folder.names())

    def by_index(self, index: int) -> Handle:
        return self.by_address(self._folder.names()[index])

    def by_address(self, address: str) -> Handle:
        if not self._folder.inode(f"{address}/{FILE}"):
            raise DeviceError(
                State.ERROR, "the capture has no answers of NVML for it; its doctor.txt says why"
            )
        return ReplayHandle(_Answers(self._folder / address))


class _Answers:
    def __init__(self, folder: Files) -> None:
        self._folder = folder
        self._data: bytes | None = None
        self.known: dict[str, Any] = {}
        self.refresh()

    def refresh(self) -> None:
        if (data := self._folder.read(FILE, long=True)) != self._data:
            try:
                self.known, self._data = dict(json.loads(data or b"")), data
            except (TypeError, ValueError, RecursionError) as error:
                raise DeviceError(
                    State.ERROR, f"{self._folder.path}{FILE}: not a JSON object: {error}"
                ) from None


class ReplayHandle:
    """A question that has no answer in the file is not supported."""

    def __init__(self, answers: _Answers, prefix: str = "") -> None:
        self._answers = answers
        self._prefix = prefix
        self._xids_given: int | None = None

    def ask(self, function: Callable[..., Any], *arguments: int) -> Any:
        return _structs(self._answer(_question(function, arguments)))

    def fields(self, keys: tuple[FieldKey, ...]) -> list[tuple[int, int, float]]:
        unknown = {"error": nvml.NVML_ERROR_NOT_SUPPORTED}
        answers = (
            self._answers.known.get(f"{self._prefix}field {field} {scope}", unknown) for field, scope in keys
        )
        return [
            (answer["error"], 0, 0) if isinstance(answer, dict) else (0, answer[0], answer[1])
            for answer in answers
        ]

    def profile(self, instance: int | None, ids: Sequence[int]) -> dict[int, float]:
        return {int(key): value for key, value in self._answer(_gpm(instance)).items() if int(key) in ids}

    def xids(self) -> list[int]:
        # Each reading begins with this call, and the demo rewrites the file between readings.
        self._answers.refresh()
        codes: list[int] = self._answers.known.get("xids", [])
        given, self._xids_given = self._xids_given, 0 if self._xids_given is None else len(codes)
        return [] if given is None else codes[given:]

    def mig_device(self, index: int) -> Handle:
        prefix = f"mig {index} "
        if not any(question.startswith(prefix) for question in self._answers.known):
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
        return ReplayHandle(self._answers, prefix)

    def free_profiles(self) -> None:
        """A file has no samples."""

    def close(self) -> None:
        """A file holds nothing open."""

    def _answer(self, question: str) -> Any:
        answer = self._answers.known.get(self._prefix + question, {"error": nvml.NVML_ERROR_NOT_SUPPORTED})
        if isinstance(answer, dict) and "error" in answer:
            raise nvml.NVMLError(answer["error"])
        return answer
