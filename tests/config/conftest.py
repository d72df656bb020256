import pytest

from schedd.config.load import load_with_diagnostics


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_content


@pytest.fixture
def load_maui_text(write_file):
    return lambda text: load_with_diagnostics(write_file("maui.cfg", text))
