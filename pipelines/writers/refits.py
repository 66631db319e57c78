"""Settles whether rows that seem not to fit their codec do not, by fitting another on them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from packmix.planning.classify import Stratum
from packmix.planning.plan import Plan
from packmix.planning.pool.index import identify
from packmix.planning.pool.segments import Segment
from packmix.planning.stored_codecs import Codecs
from packmix.quantize.feature import FittedGroup
from packmix.quantize.fitting.refit import limit_notice, unfit_notice
from packmix.schemas.limits import MAX_CODECS
from packmix.schemas.stored.metadata import Notice
from packmix.sources.fragments import Fragment
from packmix.transforms.pool.summary import stored_records

from ..build_pipelines import BuildPipelines
from ..planned_build import PlannedBuild


@dataclass
class PoolRefits:
    """The launcher fits between rounds of packing, so that timing never decides any bytes."""

    pipelines: BuildPipelines
    planned: PlannedBuild
    # The segments, or parts of them, that the previous build lacked.
    new: Mapping[str, Segment]
    # Makes fragments readable that were only remembered.
    opened: Callable[[Sequence[Fragment]], Sequence[Fragment]]
    notices: list[Notice] = field(default_factory=list)
    _tried: set[tuple[str, ...]] = field(default_factory=set)

    def add_codec(self, codecs: Codecs) -> list[str]:
        """Adds one to `codecs` if some segments need it, and returns those, to be packed again."""
        for name, unfit in self._unfit().items():
            current = codecs[name]
            if len(current.members) >= MAX_CODECS:
                self.notices.append(limit_notice(name))
                continue
            # Segments that were suspected by chance could hide one that does not fit at all.
            for chosen in (unfit, unfit[:1]):
                if (name, *sorted(chosen)) not in self._tried:
                    self._tried.add((name, *sorted(chosen)))
                    if better := self._fit(current, chosen):
                        codecs[name] = current.with_member(better)
                        return unfit
        return []

    def harm(self, codecs: Codecs) -> list[Notice]:
        """For `codecs_from`. The new rows are judged together, as those of shards are."""
        return [unfit_notice(name) for name in self._unfit() if self._fit(codecs[name], self.new)]

    def _unfit(self) -> dict[str, list[str]]:
        """Returns each group's suspected segments, worst first."""
        records = stored_records(self.pipelines.pending.output, list(self.new))
        found: dict[str, dict[str, float]] = {}
        for segment, record in zip(self.new, records, strict=True):
            for group, misfit in record.misfit.items():
                found.setdefault(group, {})[segment] = -misfit
        return {group: sorted(each, key=each.__getitem__) for group, each in sorted(found.items())}

    def _fit(self, current: FittedGroup, names: Collection[str]) -> FittedGroup | None:
        plan = _train_rows_of(self.planned.plan, [self.new[name] for name in names], self.opened)
        return self.pipelines.better_codec(replace(self.planned, plan=plan), current)


def _train_rows_of(
    plan: Plan,
    segments: Sequence[Segment],
    opened: Callable[[Sequence[Fragment]], Sequence[Fragment]],
) -> Plan:
    assert plan.task_reader is not None
    fragments = opened([fragment for segment in segments for fragment in segment.fragments])
    wanted = {str(identify(fragment)): fragment for fragment in fragments}
    tasks = [
        tuple(
            n._replace(fragment=wanted[key])
            for n in task
            if (key := str(identify(n.fragment))) in wanted
        )
        for task in plan.train_tasks
    ]
    rows_read = np.zeros_like(plan.rows_read)
    for stratum, rows in sum((s.stratum_counts() for s in segments), Counter[Stratum]()).items():
        rows_read[plan.task_reader.places[stratum][:2]] += rows
    return replace(plan, train_tasks=list(filter(None, tasks)), rows_read=rows_read)
