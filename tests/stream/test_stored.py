import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamcell.stream import stored
from streamcell.stream.errors import InputError

CONTENT = {"weights": np.arange(6.0).reshape(2, 3)[:, ::2], "count": np.int64(3), "name": "é"}
PACKED = stored.pack("model", 1, CONTENT)


def test_arrays_come_back_writable_and_equal():
    content = stored.unpack(PACKED, "model", 1, "m")
    assert content["weights"].tolist() == [[0, 2], [3, 5]]
    assert content["weights"].flags.writeable
    assert (content["count"], content["name"]) == (3, "é")


@given(place=st.integers(0, len(PACKED) - 1), flip=st.integers(1, 255), is_cut=st.booleans())
def test_any_damage_is_refused_by_name(place, flip, is_cut):
    damaged = PACKED[:place] + (b"" if is_cut else bytes([PACKED[place] ^ flip]) + PACKED[place + 1 :])
    with pytest.raises(InputError, match=r"^plant\.model is"):
        stored.unpack(damaged, "model", 1, "plant.model")


@pytest.mark.parametrize(
    ("kind", "version", "message"), [("model", 2, "upgrade"), ("backup", 1, "holds a backup")]
)
def test_a_newer_format_or_another_kind_is_refused(kind, version, message):
    with pytest.raises(InputError, match=message):
        stored.unpack(stored.pack(kind, version, {}), "model", 1, "m")


def test_a_huge_file_of_another_sort_is_refused_unread(tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(2**38)  # sparse
    with pytest.raises(InputError, match="is not a streamcell model"):
        stored.load(tmp_path / "film.mp4", "model", 1)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model"
    path.write_text("old")

    def write_half():
        with stored.replacing(path) as draft:
            draft.write_text("half")
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        write_half()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
