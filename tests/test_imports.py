import sys
import threading
import time

import pytest

from treadle import imports


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "sound_module.py").write_text("import threading\nthread = threading.current_thread()\n")
    (tmp_path / "broken_module.py").write_text("raise OSError('a library is missing')\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_expected", [])
    yield
    sys.modules.pop("sound_module", None)


def test_the_caller_imports_while_the_work_runs_and_a_broken_module_waits_for_its_user():
    def work():
        deadline = time.monotonic() + 60
        while "sound_module" not in sys.modules and time.monotonic() < deadline:
            time.sleep(0.01)
        return "sound_module" in sys.modules

    imports.expect("broken_module", "absent_module", "sound_module")
    assert "sound_module" not in sys.modules
    assert imports.while_importing(work)
    assert sys.modules["sound_module"].thread is threading.current_thread()
    with pytest.raises(OSError, match="a library is missing"):
        import broken_module  # noqa: F401


def test_the_works_error_reaches_the_caller():
    imports.expect("sound_module")
    with pytest.raises(ZeroDivisionError):
        imports.while_importing(lambda: 1 / 0)


def test_with_nothing_left_to_import_the_work_stays_in_its_thread():
    imports.expect("sys")
    assert imports.while_importing(threading.current_thread) is threading.current_thread()
