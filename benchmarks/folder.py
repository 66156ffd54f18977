"""Runs the property test of a run's folder long: random sequences of training, kills, damage, moves and branches."""

import argparse
import collections
import sys
from pathlib import Path

import hypothesis
from common import describe_machine, print_table
from hypothesis import stateful

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.folder_machine import FolderMachine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_sequences", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    totals = collections.Counter()

    @hypothesis.seed(flags.seed)
    class Counted(FolderMachine):
        def teardown(self):
            totals.update(self.counts, sequences=bool(self.counts))
            if totals["sequences"] % 100 == 0:
                print(totals["sequences"], file=sys.stderr, end=" ")
            super().teardown()

    settings = hypothesis.settings(
        max_examples=flags.n_sequences,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(Counted, settings=settings)
    print(describe_machine())
    print_table(["What", "Count"], sorted(totals.items()))


if __name__ == "__main__":
    main()
