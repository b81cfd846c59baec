"""--tokens, --samples, --phase and --max-passes, as the user gives them and as a manifest holds them."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from shardtool.core.errors import UsageError
from shardtool.documents.budget import Budget, Phase
from shardtool.planning.choices import Weights, by_name, is_named, parse_proportions

Phases = Mapping[int | str, Weights] | Sequence[str] | str

_COUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmbt%]?)", re.IGNORECASE)


def parse_count(flag: str, given: object, whole: int | None = None) -> int:
    """From `300B`, `2.5M` or a number, or from a percentage if there is a `whole`."""
    match = _COUNT.fullmatch(re.sub("[_,]", "", str(given).strip()))
    if match and match[2] == "%" and whole:
        return round(Fraction(match[1]) * whole / 100)
    if match and match[2] != "%":
        count = Fraction(match[1]) * 1000 ** " kmbt".index(match[2].lower() or " ")
        if count.denominator == 1 and (count or whole) and count < 2**53:
            return int(count)
    raise UsageError(
        f"{flag} takes a count such as 5000, 2.5M or 300B{', or a percentage' * bool(whole)}, not {given!r}."
    )


def shares_of(phase: Phase) -> np.ndarray[Any, Any]:
    return np.array([weight / sum(phase.weights) for weight in phase.weights])


def _are_alike(one: Phase, other: Phase) -> bool:
    return bool(np.allclose(shares_of(one), shares_of(other), rtol=1e-9, atol=0))


def phase_at(phases: list[Phase], place: int) -> int:
    """The number of the one that is in force there."""
    return sum(each.start <= place for each in phases) - 1


def widened(budget: Budget, count: int) -> Budget:
    """For datasets that have been added."""
    added = count - len(budget.max_passes)
    phases = [replace(each, weights=each.weights + [0.0] * added) for each in budget.phases]
    return replace(budget, phases=phases, max_passes=budget.max_passes + [None] * added)


@dataclass(frozen=True)
class BudgetChoices:
    unit: Literal["tokens", "samples"] | None
    total: int | None
    phases: list[tuple[object, Any]]  # They are parsed once the datasets have names.
    max_passes: Weights | float | None

    @classmethod
    def checked(
        cls, tokens: object, samples: object, phase: Phases | None, max_passes: Weights | float | None
    ) -> "BudgetChoices":
        if tokens is not None and samples is not None:
            raise UsageError("--tokens and --samples both set the length of the run. Give one.")
        texts = [phase] if isinstance(phase, str) else phase or ()
        pairs = list(phase.items()) if isinstance(phase, Mapping) else [str(each).partition(":")[::2] for each in texts]
        if wrong := [at for at, weights in pairs if weights == ""]:
            raise UsageError(f"--phase takes AT:NAME=W,..., such as 90%:web=0.6,math=0.4, not {wrong[0]!r}.")
        if tokens is not None:
            return cls("tokens", parse_count("--tokens", tokens), list(pairs), max_passes)
        if samples is not None:
            return cls("samples", parse_count("--samples", samples), list(pairs), max_passes)
        return cls(None, None, list(pairs), max_passes)

    def check_against(self, old: Budget | None) -> None:
        if not (old or self.unit) and (self.phases or self.max_passes is not None):
            raise UsageError("--phase and --max-passes need the length of the run. Give --tokens or --samples.")
        if old and self.unit not in (None, old.unit):
            raise UsageError(f"The run is counted in {old.unit}. Change its length with --{old.unit}, or plan afresh.")

    def applied(
        self, old: Budget, had: list[Phase], weights: Weights | None, names: list[str], reached: Callable[[], int]
    ) -> Budget:
        """`old` with what was given. The run has followed the phases that it `had`, as far as it has `reached`."""
        total = self.total or old.total
        budget = replace(old, total=total, max_passes=self._limits(old.max_passes, names))
        if not self.phases and weights is None and (total, had) == (old.total, old.phases):
            return budget
        now, given = reached(), self._given(total, weights, names)
        if total != old.total and total < now:
            raise UsageError(f"--{old.unit} is {total:,}, but the run has read {now:,} already. It counts those too.")
        past = [each for each in had if each.start <= now]
        for phase, following in itertools.pairwise(given):
            # A percentage moves with the total, so the run may have had the phase elsewhere.
            if following.start <= now and not any(_are_alike(phase, each) for each in past):
                raise UsageError(
                    f"The run has read {now:,} {old.unit}, so --phase {phase.start:,} is over, and it had other "
                    "weights. Give only the phases that are under way or still to come."
                )
        current = old.phases[phase_at(old.phases, now)]
        if phase_at(given, now) >= 0:
            current = given[phase_at(given, now)]
        elif weights is not None:
            current = Phase(start=now, weights=parse_proportions("--weights", weights, names))
        if not (past and _are_alike(past[-1], current)):
            is_improvised = bool(now) and (weights is not None or total == old.total)
            current = replace(current, start=now, is_improvised=is_improvised)
            past = [*(each for each in past if each.start < now), current]
        coming = [each for each in given or old.phases if each.start > now and (each in had or not each.is_improvised)]
        if coming and coming[-1].start >= total:
            raise UsageError(
                f"A phase begins at {coming[-1].start:,} {old.unit}, but the run has only {total:,}. Give --phase an "
                "earlier place, such as 90%."
            )
        return replace(budget, phases=past + coming)

    def _given(self, total: int, weights: Weights | None, names: list[str]) -> list[Phase]:
        """Beside a --phase, --weights is the phase at 0."""
        phases = {
            parse_count("--phase", at, total): parse_proportions(f"--phase {at}", mix, names) for at, mix in self.phases
        }
        if len(phases) < len(self.phases):
            raise UsageError("Two of the phases begin at the same place. Give each --phase its own.")
        if phases and weights is not None:
            if 0 in phases:
                raise UsageError("--weights and --phase 0 both set the mix at the start. Give one.")
            phases[0] = parse_proportions("--weights", weights, names)
        return [Phase(start=start, weights=mix) for start, mix in sorted(phases.items())]

    def _limits(self, old: list[float | None], names: list[str]) -> list[float | None]:
        """Each replaces only its own old value, and one without a name is for all datasets."""
        given: Any = self.max_passes
        values = by_name("--max-passes", given, names, None) if is_named(given) else [given] * len(names)
        try:
            limits = [before if value is None else float(value) for before, value in zip(old, values, strict=True)]
        except (TypeError, ValueError):
            limits = [0]
        if not all(each is None or each > 0 for each in limits):
            raise UsageError(f"--max-passes takes positive numbers, as in math=4,code=2, not {given!r}.")
        return [None if each == math.inf else each for each in limits]
