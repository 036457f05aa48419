"""`omnistage bench gpu`, tried on the CPU with tiny configs."""

import json
import re

import pytest
from harness import ROOT, run

CONFIGS = {
    "config.json": (ROOT / "tests/qwen3_omni/tiny/config.json", "100 tokens", 9),
    "params.json": (ROOT / "crates/models/src/voxtral/tiny_params.json", "500 characters", 5),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_prints_a_row_for_each_load_with_its_distance_from_the_floor(name, tmp_path):
    source, workload, count = CONFIGS[name]
    (tmp_path / name).write_text(json.dumps(json.loads(source.read_text())).replace(": 2048", ": 4096"))
    result = run("bench", "gpu", tmp_path, "--device", "cpu", "--clients", "1,2", "--frames", 2)
    assert result.returncode == 0, result.stderr
    rows = [re.split(r"\s\s+", line) for line in result.stdout.split("underruns\n")[1].splitlines()]
    assert len(rows) == count and [row[:2] for row in rows[1:3]] == [[workload, "1"], [workload, "2"]]
    assert all(float(row[2]) > 0 and float(row[6]) >= 0 for row in rows)
    assert all(float(row[column].removesuffix("x")) > 1 for row in rows[:3] for column in (3, 7))
