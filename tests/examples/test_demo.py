import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_predicts_the_hang_and_then_mends_it(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py", tmp_path], text=True)
    assert output.index("DDP would hang after step 12") < output.index("No hang: every rank takes 32 steps")
    assert output.endswith("Every rank took 32 steps, and each of the 1,003 samples came once.\n")


def test_every_example_is_run_by_a_test_or_imported_by_another():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    examples = "".join(path.read_text() for path in EXAMPLES.glob("*.py"))
    unnamed = [path for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in tests]
    assert [path.name for path in unnamed if f"from {path.stem} import" not in examples] == []
