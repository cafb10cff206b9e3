from pathlib import Path

from helpers import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_rlds_example_has_flat_memory_and_no_tensorflow(tmp_path):
    code = """
        import sys, tracemalloc
        sys.path.insert(0, sys.argv[1])
        import rlds_windows
        from tfbridge.runtime import reading

        reading._TASK_SECONDS = 0  # or the machine's speed decides how many episodes load at once
        rlds_windows.write_folder(sys.argv[2], episodes=100, size=256)
        data = rlds_windows.windows(sys.argv[2], length=2, batch=8)
        data = data.options(threads=1, read_ahead=1)
        tracemalloc.start()
        held = [tracemalloc.get_traced_memory()[0] for batch in data]
        assert "tensorflow" not in sys.modules
        third = len(held) // 3
        print(len(held), max(held[:third]), max(held[third:]))
    """
    batches, early, late = map(int, run_python(code, EXAMPLES, tmp_path).split())
    decoded_windows = 200 * 2 * 256 * 256 * 3
    assert batches > 250
    assert late < 1.5 * early
    assert late < decoded_windows / 4
