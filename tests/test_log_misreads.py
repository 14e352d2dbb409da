"""Logs that invite a wrong reading: each is read rightly, or is pointed out."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import torchwfa

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LONG_ID = 1_790_000_000_000_000_000
ROW = np.arange(40)
STEP = ROW % 10
LAST = STEP == 9


def log(rows=40, **columns):
    """Episodes of ten steps, in which the reward is the step's number."""
    row = np.arange(rows)
    usual = {"episode": row // 10, "observation": row % 2, "action": np.where(row % 3, "run", "fix")}
    return pd.DataFrame(usual | {"reward": row % 10} | columns)


@pytest.fixture(params=["frame", "csv", "jsonl", "folder", "stream"])
def read(request, tmp_path):
    def read(frame, **options):
        if request.param == "frame":
            return torchwfa.read_log(frame, **options)
        path = tmp_path / f"log.{request.param}"
        if request.param == "csv":
            frame.to_csv(path, index=False)
        elif request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            path.mkdir(exist_ok=True)
            frame.to_parquet(path / "part.parquet", index=False)
        if request.param == "stream":
            return torchwfa.stream_log(path, **options).sample
        return torchwfa.read_log(path, **options)

    return read


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "log.csv").write_text(text)
        return torchwfa.read_log(tmp_path / "log.csv", **options)

    return read_text


@pytest.mark.parametrize("flag", [LAST, 1.0 * (ROW == 19), np.where(LAST, "yes", "")])
def test_an_end_flag_is_told_by_its_content(read, flag):
    with pytest.warns(UserWarning, match=r"terminated=kaputt[?] if the process ends"):
        assert not read(log(**{"Kaputt?": flag})).terminated.any()
    assert read(log(**{"Kaputt?": flag}), terminated="kaputt?").terminated[1]


@pytest.mark.parametrize("marks", [1 - LAST, np.where(LAST, "died", "fine")])
def test_an_end_that_is_marked_in_another_way(read, marks):
    with pytest.warns(UserWarning, match=r"the state column .* add a column named terminated"):
        read(log(state=marks))


def test_an_end_flag_that_stays_true_through_padding():
    with pytest.warns(UserWarning, match="terminated=over"):
        torchwfa.read_log(log(over=STEP >= 6))


def test_an_end_flag_late_in_a_long_shuffled_file(read_text):
    frame = log(12_000, step=np.arange(12_000) % 10, fin=False).sample(frac=1, random_state=0)
    frame.loc[frame.index[frame.step == 9][-1], "fin"] = True
    with pytest.warns(UserWarning, match="terminated=fin"):
        read_text(frame.to_csv(index=False))


def test_a_second_flag_where_nothing_labels_the_episodes(read):
    frame = log(terminated=ROW == 9, timeouts=LAST & (ROW > 9)).drop(columns="episode")
    with pytest.warns(UserWarning, match="truncated=timeouts"):
        assert read(frame).lengths.tolist() == [10, 30]
    assert read(frame, truncated="timeouts").lengths.tolist() == [10] * 4


def test_other_columns_are_left_alone(read):
    noise = np.random.default_rng(0).normal(size=40)
    others = {"alarm": STEP % 3 == 0, "site": ROW // 20, "t": STEP, "noise": noise, "tags": [[1, 2]] * 40}
    assert read(log(**others, truncated=LAST, timeout=LAST)).lengths.tolist() == [10] * 4


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_padding_is_left_out(read, flag):
    frame = log(**{flag: STEP >= 6 + ROW // 10})
    frame.loc[STEP > 6 + ROW // 10, "action"] = "pad"
    with pytest.warns(UserWarning, match=r"All 6 such rows .* left out as padding"):
        data = read(frame)
    assert (data.lengths.tolist(), data.actions) == ([7, 8, 9, 10], ("fix", "run"))
    assert data.terminated.tolist() == [flag == "terminated"] * 4


@pytest.mark.parametrize(("flags", "episodes"), [(STEP == 4, 8), (ROW < 10, 13)])
def test_other_rows_after_an_end_begin_an_episode(read, flags, episodes):
    with pytest.warns(UserWarning, match=r"follows the end of its episode. It begins a new episode"):
        assert read(log(terminated=flags)).num_episodes == episodes


def test_padding_without_labels_is_pointed_out(read):
    with pytest.warns(UserWarning, match=r"episode of one step \(12 in all\)"):
        read(log(terminated=STEP >= 6).drop(columns="episode"))


@pytest.mark.parametrize(
    "frame",
    [
        log(t=STEP)[::-1],
        log(t=ROW * 0.37)[::-1],
        log(t=STEP).sample(frac=1, random_state=0),
        log(t=pd.date_range("2024-03-01", periods=40).astype(str)).sample(frac=1, random_state=0),
        log(t=STEP, terminated=LAST).drop(columns="episode")[::-1],
    ],
    ids=["newest first", "seconds", "shuffled", "dates", "no labels"],
)
def test_a_counter_that_goes_backwards_is_pointed_out(read, frame):
    with pytest.warns(UserWarning, match=r"t goes backwards.* step=t"):
        read(frame)
    assert read(frame, step="t").reward.tolist() == STEP.tolist()


def test_newest_first_without_labels_keeps_each_end_with_its_episode():
    frame = log(step=STEP, reward=ROW, terminated=LAST).drop(columns="episode")[::-1]
    assert torchwfa.read_log(frame).reward.tolist() == ROW.tolist()


def test_a_countdown_beside_a_clock_is_no_fault():
    assert torchwfa.read_log(log(time=ROW, left=9 - STEP)).reward.tolist() == STEP.tolist()


HEAD = "episode,observation,action,reward,terminated\n"


@pytest.mark.parametrize("rows", [2, 10_500])
def test_short_rows(read_text, rows):
    start = HEAD + "1,x,run,1,false\n" * rows
    with pytest.raises(ValueError, match=f"line {rows + 2} has only 4 of the header's 5 cells.*cut short"):
        read_text(start + "1,y,run,-12")
    for wrapped in ("x", '"x\ny"'):
        with pytest.warns(UserWarning, match=f"line {rows + 3} has only 4 .*1 such rows"):
            assert read_text(f"{start}\n1,y,run,-12\n1,{wrapped},run,1,\n").num_steps == rows + 2


def test_a_writer_that_leaves_out_empty_last_cells_is_still_read(read_text):
    with pytest.warns(UserWarning, match="line 2 has only 4"):
        assert read_text(HEAD + "1,x,run,1\n1,x,run,2,true\n2,x,run,3").terminated.tolist() == [True, False]


@pytest.mark.parametrize(
    "text", ["action,observation,reward\na,x,1\na,x,-12", "reward,observation,action\n1,x,run\n1,x,ru"]
)
def test_a_last_cell_that_may_be_cut(read_text, text):
    with pytest.warns(UserWarning, match="line 3 has no line end"):
        read_text(text)
    assert read_text(text + "\n").num_steps == 2
    assert read_text(HEAD + "1,x,run,1,false\n1,x,run,2,true").num_steps == 2


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ","},
        {},
        {"delimiter": "\t", "fmt": "%.3f"},
        {"delimiter": ";", "comments": "%", "fmt": "%.1E"},
    ],
)
def test_numpy_savetxt(options, tmp_path):
    header = options.get("delimiter", " ").join(["observation_heat", "action", "reward", "terminated"])
    np.savetxt(
        path := tmp_path / "log.txt", np.c_[STEP % 3 + 0.5, 0 * ROW, STEP, LAST], header=header, **options
    )
    data = torchwfa.read_log(path)
    assert (data.sensors, data.actions, data.terminated.tolist()) == (("heat",), ("0",), [True] * 4)
    assert data.reward.tolist() == STEP.tolist()


def test_a_hash_in_a_frame_in_a_name_or_above_the_header(read_text):
    assert torchwfa.read_log(log().rename(columns={"episode": "# episode"})).num_episodes == 4
    text = log().to_csv(index=False)
    assert read_text(text.replace("episode", "#run"), episode="#run").num_episodes == 4
    assert read_text(f"# {text.splitlines()[0]}\n{text}").num_steps == 40


@pytest.mark.parametrize("doses", [("none", "5", "10"), ("None", "0.5", "2.5")])
def test_none_among_a_few_numbers_is_a_value(read, doses):
    frame = log(action=np.array(doses)[ROW % 3], observation=np.array(doses)[ROW % 3])
    with pytest.warns(UserWarning, match="taken as one more value"):
        data = read(frame)
    assert set(data.actions) == set(data.observations) == set(doses)
    assert read(frame, missing=doses[0]).first_observation[0] == -1


def test_none_among_measurements_is_a_gap_that_is_pointed_out(read_text):
    heat = np.random.default_rng(0).normal(size=10_500).round(3).astype(str)
    for row in (10, 10_400):
        with pytest.warns(UserWarning, match="'None' is taken as no reading"):
            data = read_text(
                log(10_500, observation=np.where(np.arange(10_500) == row, "None", heat)).to_csv()
            )
        assert np.flatnonzero(data.first_observation == -1).tolist() == [row // 10]
    with pytest.raises(ValueError, match="episode 'None' must label"):
        torchwfa.read_log(log(episode=["None", *ROW[1:]]))


def test_long_whole_numbers_stay_apart(read):
    seen = pd.array([LONG_ID, LONG_ID + 1, None, LONG_ID + 2] * 10, "Int64")
    frame = log(episode=LONG_ID + ROW // 10, step=LONG_ID + ROW).assign(observation=seen).convert_dtypes()
    data = read(
        frame[::-1].reindex([*range(39, -1, -1), 99]).astype({"observation": "Int64"}).pipe(exact_json)
    )
    assert (data.lengths.tolist(), data.reward.tolist()) == ([10] * 4, STEP.tolist())
    assert data.observations == tuple(str(LONG_ID + n) for n in range(3))


def exact_json(frame):
    """to_json writes nullable integers as floats."""
    return frame.astype(object).where(frame.notna(), None)


@pytest.mark.parametrize("blank", ["", "\n"])
def test_long_steps_in_a_long_file(read_text, blank):
    text = log(10_500, step=LONG_ID + np.arange(10_500))[::-1].to_csv(index=False)
    assert read_text(text + blank).reward.tolist() == list(range(10)) * 1050


@pytest.mark.parametrize("kind", ["uint64", "str"])
def test_long_ids_in_files_of_different_types(kind, tmp_path):
    log(episode=LONG_ID + ROW // 10).to_parquet(tmp_path / "a.parquet")
    log(episode=LONG_ID + 4 + ROW // 10).astype({"episode": kind}).to_parquet(tmp_path / "b.parquet")
    log(episode=1.0 * (ROW // 10)).to_parquet(tmp_path / "c.parquet")
    assert torchwfa.read_log(tmp_path).num_episodes == torchwfa.stream_log(tmp_path).num_episodes == 12


@pytest.mark.parametrize("ids", [1.0 * (LONG_ID + ROW // 10), np.float32(2**25 + ROW // 10), "1.79E+18"])
def test_ids_that_have_already_lost_digits_are_pointed_out(ids):
    with pytest.warns(UserWarning, match=r"the episode column .* too few digits"):
        torchwfa.read_log(log(episode=ids))


HOURS = pd.date_range("2024-03-01 22:00", periods=40, freq="5h")


@pytest.mark.parametrize(
    "steps",
    [
        HOURS.strftime("%Y-%m-%d %H:%M:%S UTC"),
        HOURS.strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC"),
        HOURS.strftime("%d %b %Y %I:%M %p CET"),
        HOURS - HOURS[0],
        [str(span) for span in (HOURS - HOURS[0]).to_pytimedelta()],
        [span.isoformat() for span in HOURS - HOURS[0]],
        [f"{5 * hour}:00:00" for hour in ROW],
        *(pd.period_range("2020-01-01", periods=40, freq=unit) for unit in ("Q", "M", "W", "h")),
        [f"Q{n % 4 + 1} {2020 + n // 4}" for n in ROW],
        pd.date_range("2024-11-04", periods=40, freq="7D").strftime("%G-W%V"),
    ],
    ids=lambda steps: str(steps[5]),
)
def test_times_as_databases_write_them(read_text, steps):
    frame = log(step=steps).sample(frac=1, random_state=0)
    for data in (torchwfa.read_log(frame), read_text(frame.to_csv(index=False))):
        assert data.reward.tolist() == STEP.tolist()


def test_two_named_zones_are_refused():
    with pytest.raises(ValueError, match="row 1: step '2024-10-27 02:10 CET' is not"):
        torchwfa.read_log(log(2, step=["2024-10-27 02:30 CEST", "2024-10-27 02:10 CET"]))


@pytest.mark.parametrize("sees_rewards", [False, True])
@pytest.mark.usefixtures("hasty")
def test_a_lone_sensor_keeps_its_name_and_its_plain_shape(sees_rewards, tmp_path):
    tiger = torchwfa.tiger()
    steps = torchwfa.sample(tiger, 600)
    names = {"action": np.array(steps.actions)[steps.action], "reward": steps.reward}
    frame = pd.DataFrame(names | {"Roar": np.array(steps.observations)[steps.observation]})
    data = torchwfa.read_log(frame, next_observation="Roar", sees_rewards=sees_rewards)
    assert (data.sensors, data.observations, data.observation.shape) == (
        ("Roar",),
        tiger.observations,
        (600,),
    )
    with warnings.catch_warnings(action="ignore"):
        torchwfa.fit(data, 0.5, num_states=2, search=False, max_epochs=0, estimate=False).save(
            tmp_path / "a.pt"
        )
    agent = torchwfa.load(tmp_path / "a.pt")
    assert agent.sensors == ("Roar",)
    assert agent.episode({"Roar": "tiger-left"}).value() == agent.episode("tiger-left").value()
    assert -200 <= torchwfa.evaluate(agent, tiger, episodes=5).mean <= 20


@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_odometer_that_is_reset_is_a_measurement(kind, sign):
    miles = (
        (9000 + sign * np.random.default_rng(0).uniform(20, 100, (4, 100)).cumsum(axis=1))
        .ravel()
        .astype(kind)
    )
    data = torchwfa.read_log(log(400, episode=0, observation=miles))
    assert data.raw["observation"][:-1].tolist() == miles[1:].tolist()
    with pytest.raises(ValueError, match="like an id or a time"):
        torchwfa.read_log(log(400, episode=0, observation=np.sort(miles)))


def test_an_odometer_that_restarts_with_each_episode_is_read():
    miles = np.random.default_rng(0).uniform(20, 100, (40, 10)).cumsum(axis=1).ravel()
    with pytest.warns(UserWarning, match="rises at every step"):
        assert "observation" in torchwfa.read_log(log(400, observation=miles)).bins


def test_decimals_are_named_without_their_padding(tmp_path):
    amounts = [Decimal(text).quantize(Decimal("1e-9")) for text in ("0", "0.5", "10", "100.25")] * 10
    log(action=amounts, reward=amounts).to_parquet(tmp_path / "log.parquet")
    data = torchwfa.read_log(tmp_path / "log.parquet")
    assert (set(data.actions), data.reward[:4].tolist()) == (
        {"0", "0.5", "10", "100.25"},
        [0, 0.5, 10, 100.25],
    )


@pytest.mark.parametrize("row", ["Total,,,180", ",,,180", ",,Total,180", "Average,,,4.5"])
def test_a_totals_row_is_left_out(read_text, row):
    with pytest.warns(UserWarning, match="line 42 is a total"):
        data = read_text(f"{log().to_csv(index=False)}{row}\n")
    assert (data.num_steps, data.actions) == (40, ("fix", "run"))


def test_a_note_below_the_table_is_refused_as_one(read_text):
    with pytest.raises(ValueError, match=r"line 42: the empty action .* a total, a note"):
        read_text(f"{log(step=STEP).to_csv(index=False)}Exported on Monday,,,,\n")
