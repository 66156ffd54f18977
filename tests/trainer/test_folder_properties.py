"""Whatever happens to a run's folder, nothing whole is lost, and a resume is exact or says that it is not."""

import hypothesis
from hypothesis import stateful

from tests.support.folder_machine import FolderMachine


def test_any_sequence_of_kills_damage_moves_changes_and_branches():
    settings = hypothesis.settings(
        max_examples=12, stateful_step_count=10, suppress_health_check=list(hypothesis.HealthCheck)
    )
    stateful.run_state_machine_as_test(FolderMachine, settings=settings)
