import sys

import pytest

from benchmarks.__main__ import main


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_the_load_benchmark_gets_exact_text_in_both_protocols():
    assert main(["serve-500", "--quick", "--python", sys.executable, "--only", "ours"]) == 0
