import pytest

from tests.support.command import measure
from tests.support.engines import grid
from tests.support.nvml import GPU_ENGINE, Driver


@pytest.mark.slow
def test_throughput_is_divided_by_the_gpus_in_use_and_extrapolated_to_the_node(tmp_path):
    done = measure(
        tmp_path,
        "m",
        "--backend",
        GPU_ENGINE,
        "--tp",
        2,
        *grid(),
        "--verbose",
        env=Driver.create(tmp_path, 8).env,
    )
    rate = done.points[0]["metrics"]["output_tok_per_s"]
    assert float(done.rows[0]["output_tok_per_s_per_gpu"]) == pytest.approx(rate / 2, abs=0.001)
    table = done.stdout.split("Output tokens a second (simulated)")[1].splitlines()
    assert "(extrapolated)" in table[2]
    assert [float(cell.replace(",", "")) for cell in table[4].split()[-4:]] == pytest.approx(
        [2, rate, rate / 2, rate * 4], rel=0.01
    )
