import pytest


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A quantised GGUF model. As a llama with a BOS, it has the most to get wrong."""
    from fastgrpo.export import export_model
    from tests.export.models import make_model

    folder = tmp_path_factory.mktemp("gguf")
    model = make_model(folder / "model", "llama3")
    return export_model(model, format="gguf", precision="q8_0", output=folder / "base.gguf").output
