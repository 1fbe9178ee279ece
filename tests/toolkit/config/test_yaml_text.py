import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recall_rl.config.layers import checked, config_text, value_text
from recall_rl.config.yaml_text import MOST_BYTES, is_plain, parse_yaml, read_yaml, to_yaml


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(path)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"5.0e5": 500_000, "5e6": 5_000_000, "1E+3": 1000, "3e-4": 0.0003, "1_000": 1000, "1.0": 1.0}.items(),
        *{".5": 0.5, "010": 10, "-1": -1, "1:30": "1:30", "2020-05-01": "2020-05-01", "'5e5'": "5e5"}.items(),
        *{"~": None, "": None, "no": False, "True": True, "none": "none", "1e999": float("inf")}.items(),
        *{"0o17": "0o17", "12e4567": "12e4567", "y": "y", "=": "=", ".5e3": 500}.items(),
    ],
)
def test_scalars(text, value):
    found = parse_yaml(f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    text = line_end.join(["---", "a:\t# note", "\t", "\xa0 b:\xa0café  ", "  c:\t2"])
    assert read(tmp_path, text.encode(encoding)) == {"a": {"b": "café", "c": 2}}


@pytest.mark.parametrize(
    "written", [r"C:\temp\new.demo", r"'C:\temp\new.demo'", r'"C:\temp\new.demo"', r'"C:\\temp\\new.demo"']
)
def test_backslashes_in_paths(tmp_path, written):
    assert read(tmp_path, f"demo_path: {written}") == {"demo_path": r"C:\temp\new.demo"}


def test_anchors_and_merges():
    assert parse_yaml("a: &a {x: 1, y: 2}\n3: {y: 3, <<: *a}")["3"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(25))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: 1\na: 2", "line 2 sets 'a' a second time"),
        ("a:\n\tb: 1", "line 2: it has a tab"),
        ("a: [1\nb: 2", "line 2"),
        ("a: 1\n---\nb: 2", "several YAML documents"),
        ("a: &a [*a]", "expands to more than"),
        (b"PK\x03\x04\x00", "not text"),
        pytest.param("[" * 5000, "depth", id="deep"),
        pytest.param(BOMB, "expands to more than", id="bomb"),
        pytest.param("#" * (MOST_BYTES + 1), "larger than", id="large"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"config.yaml: .*{cause}"):
        read(tmp_path, content)


def test_a_tag_builds_nothing(tmp_path):
    with pytest.raises(ValueError, match="only plain values"):
        read(tmp_path, f"a: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    assert not (tmp_path / "made").exists()


TEXT = st.text("ab15e.-_: #\\é", max_size=6) | st.sampled_from(["5e5", "null", "no", "010", "1_0"])
SCALARS = st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(-1e15, 1e15) | TEXT


@given(
    st.dictionaries(
        TEXT, st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)
    )
)
def test_what_is_written_reads_back(data):
    assert parse_yaml(to_yaml(data)) == data


@pytest.mark.parametrize(
    "value",
    [
        (4, [6, (7,)]),
        (),
        np.int64(10),
        np.uint64(2**64 - 1),
        np.float32(0.1),
        np.float64("-inf"),
        np.True_,
        1e16,
        2**70,
    ],
)
def test_env_arguments_keep_their_types(value):
    assert is_plain(value)
    text = config_text(checked({"env_kwargs": {"pay": value}}))
    assert repr(checked(parse_yaml(text))["env_kwargs"]["pay"]) == repr(value)
    assert "np." not in value_text(value)


def test_short_text_in_utf_8_is_not_taken_for_another_encoding(tmp_path):
    assert read(tmp_path, "demos: /home/aнн/€µ") == {"demos": "/home/aнн/€µ"}
