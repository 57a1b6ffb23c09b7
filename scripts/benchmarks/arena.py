"""Arena sizes of CNNs on the portable kernels, beside stock's and the most bytes live."""

from __future__ import annotations

import statistics

from models import CNNS, WORKLOADS
from timing import print_table, quiet

from unclone.backends import lower
from unclone.backends.pte.stats import inspect_pte
from unclone.backends.stock import lower_stock
from unclone.backends.testing import assert_matches_eager


def main() -> None:
    quiet()
    rows, ratios = [], []
    for name in CNNS:
        workload = WORKLOADS[name]()
        program = workload.export()
        lowered = lower(program, backend="portable")
        assert_matches_eager(lowered, workload.module, [workload.inputs(1)], rtol=1e-3, atol=1e-3)
        ours = lowered.report.stats
        stock = inspect_pte(lower_stock(program, backend="portable").buffer)
        ratios.append(ours.arena / stock.arena)
        rows.append(
            {
                "model": name,
                "stock": f"{stock.arena:,}",
                "unclone": f"{ours.arena:,}",
                "ratio": f"{ratios[-1]:.3f}",
                "over most live": f"{ours.arena / ours.methods[0].peak_live - 1:.2%}",
                "copied, stock": f"{stock.bytes_copied:,}",
                "copied, unclone": f"{ours.bytes_copied:,}",
            }
        )
    print_table(rows)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.3f}× stock's arena")


if __name__ == "__main__":
    main()
