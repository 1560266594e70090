"""`--by`: the keys by which holders are added up. Owners and pod labels come from kube-state-metrics."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from exporter.commands.report.period import Period
from exporter.commands.report.store import Labels, Store, one_of
from exporter.commands.report.tally import Entry, Tally, is_listed
from exporter.commands.shared.usage import words
from exporter.commands.shared.usage.model import GroupRow, Usage
from exporter.config import document
from exporter.model.allocation import Holder
from exporter.util.errors import UserError

KEYS = ("account", "user", "namespace", "owner", "model")
# The kinds of owner that have an owner of their own, and the family and the label that name them.
OWNED = {"ReplicaSet": ("kube_replicaset_owner", "replicaset"), "Job": ("kube_job_owner", "job_name")}
NOBODY = ("", "<none>")


def keys(text: str) -> list[str]:
    found = [re.sub(r"^[^:]*", lambda word: word[0].lower(), key.strip()) for key in text.split(",")]
    for key in found:
        if key not in KEYS and not re.fullmatch(r"label:[\w./-]+", key, re.ASCII):
            raise UserError(
                f"--by: there is no key {key!r:.60}; {document.suggest(key, (*KEYS, 'label:NAME'))}"
            )
    return list(dict.fromkeys(found))


class Grouping:
    def __init__(self, store: Store, common: str, period: Period, tally: Tally) -> None:
        self._store, self._common, self._period, self._tally = store, common, period, tally
        self._entries = {entry: usage for entry, usage in tally.entries.items() if is_listed(entry[0])}
        self._namespaces = sorted({holder.namespace for holder, _ in self._entries if holder.pod})
        self.gaps: list[str] = []

    def rows(self, by: Sequence[str]) -> list[GroupRow]:
        """Those that held the most come first."""
        getters = list(map(self._getter, by))
        usages: defaultdict[tuple[str, ...], Usage] = defaultdict(Usage)
        holders: defaultdict[tuple[str, ...], set[Holder]] = defaultdict(set)
        for entry, usage in self._entries.items():
            key = tuple(get(entry) for get in getters)
            usages[key].add(usage)
            if usage.held > 1e-6:
                holders[key].add(entry[0]._replace(container="", process=""))
        rows = (
            GroupRow(dict(zip(by, key, strict=True)), len(own), usages[key]) for key, own in holders.items()
        )
        return sorted(rows, key=lambda row: (-row.usage.held, row.title))

    def _getter(self, key: str) -> Callable[[Entry], str]:
        if key == "model":
            return lambda entry: self._tally.identity(entry)[1]
        if key in Holder._fields:
            return lambda entry: str(getattr(entry[0], key))
        known = self._owners() if key == "owner" else self._labels(key.removeprefix("label:"))
        lacking = sum(
            usage.held
            for (h, _), usage in self._entries.items()
            if h.pod and (h.namespace, h.pod) not in known
        )
        if lacking:
            cause = (
                "The store has no kube_pod_owner"
                if key == "owner"
                else "The store has no kube_pod_labels with that label"
            )
            fix = (
                ""
                if key == "owner"
                else f", with --metric-labels-allowlist=pods=[{key.removeprefix('label:')}]"
            )
            self.gaps.append(
                f"{cause} for pods that held {words.hours(lacking)}, so their {key} is empty. "
                f"It comes from kube-state-metrics{fix}."
            )
        return lambda entry: known.get((entry[0].namespace, entry[0].pod), "")

    def _ask(self, family: str, name: str, *more: str) -> Iterator[tuple[tuple[str, str], Labels]]:
        """Each object's namespace and name, and its labels. Those that it had for longest come last."""
        if not self._namespaces:
            return
        selectors = (
            ",".join(filter(None, (self._common, f"{label}=~{one_of(self._namespaces)}")))
            for label in ("namespace", "exported_namespace")
        )
        series = " or ".join(
            f"count_over_time({family}{{{one}}}[{self._period.seconds}s])" for one in selectors
        )
        by = ",".join(("namespace", "exported_namespace", name, f"exported_{name}", *more))
        for labels, _ in sorted(
            self._store.one(self._period.end, f"max by ({by}) ({series})"), key=lambda row: row[1]
        ):
            namespace, own = (
                labels.get(f"exported_{label}") or labels.get(label, "") for label in ("namespace", name)
            )
            yield (namespace, own), labels

    def _owners(self) -> dict[tuple[str, str], str]:
        def owners(family: str, name: str) -> dict[tuple[str, str], tuple[str, str]]:
            rows = self._ask(family, name, "owner_kind", "owner_name")
            return {key: (labels.get("owner_kind", ""), labels.get("owner_name", "")) for key, labels in rows}

        above = {kind: owners(*source) for kind, source in OWNED.items()}
        found = {}
        for (namespace, pod), (kind, name) in owners("kube_pod_owner", "pod").items():
            higher = above.get(kind, {}).get((namespace, name), ("", ""))
            found[namespace, pod] = "/".join(
                higher if higher[0] not in NOBODY else (kind, name) if kind not in NOBODY else ("Pod", pod)
            )
        return found

    def _labels(self, name: str) -> dict[tuple[str, str], str]:
        """kube-state-metrics spells `app.kubernetes.io/partOf` as `label_app_kubernetes_io_part_of`."""
        label = "label_" + re.sub(r"([a-z0-9])([A-Z])", r"\1_\2", re.sub(r"\W", "_", name)).lower()
        found = {key: labels.get(label, "") for key, labels in self._ask("kube_pod_labels", "pod", label)}
        return found if any(found.values()) else {}
