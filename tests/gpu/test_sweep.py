import pytest

from serving.verify.sweep import Status, render_cells, run_sweep

pytestmark = pytest.mark.gpu


def test_no_backend_of_the_patched_engine_is_wrong_or_crashes(patched_python):
    cells = run_sweep(patched_python)
    print(render_cells(cells))
    assert [cell for cell in cells if cell.status in (Status.WRONG, Status.CRASHED)] == []
    # Rejecting every case would pass the above. Only W4A8 has shapes that no kernel supports.
    defaults = [cell for cell in cells if cell.case.backend == "auto" and cell.case.format != "int4-fp8"]
    assert {cell.status for cell in defaults} == {Status.RIGHT}
