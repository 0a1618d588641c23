"""Clamping four of 16 spins, on the twelve set-ups of Wainwright and Jordan."""

import mfjax as mf
from benchmarks import problems


def rows(settings):
    for graph, signs, d in [] if settings.quick else problems.WAINWRIGHT_JORDAN:
        model = problems.wainwright_jordan(graph, signs, d)
        truth, inner = problems.exact(model), mf.AdaptiveTAP() if graph == "full" else mf.Bethe()
        bethe, adaptive, clamped = (
            problems.error(mf.infer(model, method), truth).mean()
            for method in (mf.Bethe(), mf.AdaptiveTAP(), mf.Clamped(inner, 4))
        )
        yield {
            "Graph, couplings, d": f"{graph}, {signs}, {d}",
            "Bethe": f"{bethe:.1e}",
            "Adaptive TAP": f"{adaptive:.1e}",
            "Clamped": f"{clamped:.1e}",
            "Bethe over clamped": f"{bethe / clamped:,.0f}×",
        }
