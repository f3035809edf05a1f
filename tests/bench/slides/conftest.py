import pytest

# `make gpu` collects every test, on hosts that have no slide libraries.
pytest.importorskip("openslide")
pytest.importorskip("shapely")
