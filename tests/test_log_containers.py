"""Compressed text, JSON Lines, workbooks and folders hold the same steps as a plain file."""

import gzip
import sys

import numpy as np
import pandas as pd
import pytest

import torchwfa

ROW = np.arange(30)
FRAME = pd.DataFrame(
    {
        "episode": ROW // 10,
        "step": pd.Timestamp("2024-01-01") + pd.to_timedelta(ROW, "D"),
        "observation": np.array(["NA", "EU", None])[ROW % 3],
        "action": np.where(ROW % 4, "run", "réparer"),
        "reward": ROW / 10,
        "terminated": ROW == 9,
    }
)


def steps(data):
    arrays = (data.action, data.observation, data.reward, data.lengths, data.terminated)
    return data.actions, data.observations, [array.tolist() for array in arrays]


def write(path, **options):
    if ".xlsx" in path.name:
        FRAME.to_excel(path, index=False, startrow=2, startcol=1)
    elif "json" in path.name:
        FRAME.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        FRAME.to_csv(path, index=False, **options)
    return path


@pytest.mark.parametrize(
    "suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "tar.gz", "jsonl", "ndjson", "jsonl.gz", "xlsx"]
)
def test_a_container_is_read_whole_or_refused(suffix, tmp_path):
    path = write(tmp_path / f"log.{suffix}")
    assert steps(torchwfa.read_log(path)) == steps(torchwfa.read_log(FRAME))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(
        ValueError, match=r"damaged|cannot be unpacked|line 30: expected one whole JSON object"
    ):
        torchwfa.read_log(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz"])
def test_an_encoding_is_named_and_never_guessed(name, encoding, tmp_path):
    path = write(tmp_path / name, encoding=encoding)
    assert steps(torchwfa.read_log(path, encoding=encoding)) == steps(torchwfa.read_log(FRAME))
    with pytest.raises(ValueError, match="with the option encoding"):
        torchwfa.read_log(path)
    with pytest.raises(ValueError, match="encoding must name one"):
        torchwfa.read_log(path, encoding="windows")


def test_nul_bytes_do_not_cut_a_number(tmp_path):
    (tmp_path / "log.csv").write_bytes(b"action,observation,reward\na,x,-12\0\0\0\n")
    with pytest.raises(ValueError, match="NUL bytes"):
        torchwfa.read_log(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("log.csv.gz", "row_shapes.MAX_FILE_BYTES"),
        ("log.csv.gz", "row_shapes.MAX_STEPS"),
        ("log.jsonl.gz", "json_lines.MAX_CHARACTERS"),
        ("log.xlsx", "workbook.MAX_UNPACKED_BYTES"),
        ("log.xlsx", "workbook.MAX_SHEET_CELLS"),
    ],
)
def test_the_limits_apply_to_what_is_unpacked(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(f"torchwfa.formats.{limit}", 29)
    with pytest.raises(ValueError, match="past the limit of 29"):
        torchwfa.read_log(write(tmp_path / name))


def test_a_fault_in_json_names_its_line(tmp_path):
    good = b'{"action": "a", "observation": 1, "reward": 1}\n\n'
    (path := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(good + b"[1, 2]\n" + good))
    with pytest.raises(ValueError, match="line 3: expected one whole JSON object"):
        torchwfa.read_log(path)
    path.write_bytes(gzip.compress(good + b'{"action": "a", "observation": 1}\n'))
    with pytest.raises(ValueError, match="line 3: the empty reward"):
        torchwfa.read_log(path)


def test_the_sheet_that_holds_the_log_is_found(tmp_path, monkeypatch):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        pd.DataFrame({"About": ["pumps"]}).to_excel(book, sheet_name="Notes")
        FRAME.assign(reward=FRAME.reward.where(ROW != 4)).to_excel(book, sheet_name="May", startrow=1)
        FRAME.to_excel(book, sheet_name="June")
    with (
        pytest.warns(UserWarning, match="May is read, though June"),
        pytest.raises(ValueError, match="row 7"),
    ):
        torchwfa.read_log(path)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match=r"torchwfa\[excel\]"):
        torchwfa.read_log(path)


def test_parquet_files_are_found_through_links_and_under_any_suffix(tmp_path):
    folder, elsewhere = tmp_path / "log", tmp_path / "elsewhere"
    folder.mkdir(), elsewhere.mkdir()
    for n, path in enumerate([folder / "000000_0", folder / "b.parquet.gzip", elsewhere / "a.parquet"]):
        FRAME[FRAME.episode == n].to_parquet(path)
    (folder / "README.md").write_text("Pumps")
    for link in ("day=2", "latest"):
        (folder / link).symlink_to(elsewhere)
    with pytest.warns(UserWarning, match="000000_0 is Parquet despite its suffix"):
        assert steps(torchwfa.read_log(folder)) == steps(torchwfa.read_log(FRAME))
    assert torchwfa.read_log(folder / "b.parquet.gzip").num_steps == 10
    (elsewhere / "day=3").symlink_to(tmp_path / "unmounted")
    with pytest.warns(UserWarning, match="day=3 is a link that leads nowhere"):
        assert torchwfa.read_log(elsewhere).num_steps == 10


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
def test_a_table_format_is_refused_by_name(name, record, tmp_path):
    (part := tmp_path / "lake/data/day=1").mkdir(parents=True)
    FRAME.to_parquet(part / "a.parquet")
    (tmp_path / "lake" / record).parent.mkdir()
    (tmp_path / "lake" / record).touch()
    for folder in (tmp_path, tmp_path / "lake", part):
        with pytest.raises(ValueError, match=f"lake is a table of {name}"):
            torchwfa.stream_log(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the authors and the like
def test_minari_never_loses_rows_unnoticed(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Discrete

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    zeros = np.zeros(33_000, int)
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.append(zeros, 0),
        actions=zeros,
        rewards=zeros,
        terminations=zeros > 0,
        truncations=zeros > 0,
    )
    hdf5, arrow = (
        minari.create_dataset_from_buffers(
            f"{kind}-v0", [episode], observation_space=Discrete(2), action_space=Discrete(2), data_format=kind
        )
        for kind in ("hdf5", "arrow")
    )
    assert torchwfa.read_log(hdf5).num_steps == 33_000
    with pytest.raises(ValueError, match=r"should have 33,000 steps.*data_format='hdf5'"):
        torchwfa.read_log(arrow)
