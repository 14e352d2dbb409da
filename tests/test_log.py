import re

import pytest

import torchwfa

CLEAN = """\
episode,step,observation,action,reward,next_observation,terminated,probability
1,0,quiet,run,2.5,noisy,false,0.75
1,1,noisy,repair,-10,,false,0.25
1,2,,run,2.5,quiet,true,0.75
2,0,noisy,run,-0.5,quiet,false,0.75
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return torchwfa.read_log(tmp_path / "log.csv")

    return read


def without(*columns):
    kept = [i for i, name in enumerate(HEADER.split(",")) if name not in columns]
    return "\n".join(",".join(line.split(",")[i] for i in kept) for line in CLEAN.splitlines())


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Pump 7, spring\n\n" + CLEAN,
    "blanks": CLEAN.replace("\n", "\n,,,,,,,\n\n"),
    "case": CLEAN.replace(HEADER, HEADER.title().replace("_", " ")),
    "flags": CLEAN.replace("false", "0").replace("true", "Yes"),
    "numbers": CLEAN.replace("\n1,1,", "\n1.0,1,").replace("-10", "−1e1"),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "index": "\n".join([f",{HEADER}", *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "shuffled": "\n".join([HEADER, ROWS[2], ROWS[3], ROWS[0], ROWS[1]]),
    "no-episode": without("episode"),
    "flags-only": without("episode", "step"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_steps(read, text):
    data = read(text)
    assert (data.actions, data.observations) == (("repair", "run"), ("noisy", "quiet"))
    assert (data.action.tolist(), data.observation.tolist()) == ([1, 0, 1, 1], [0, -1, 1, 1])
    assert (data.reward.tolist(), data.probability.tolist()) == (
        [2.5, -10, 2.5, -0.5],
        [0.75, 0.25, 0.75, 0.75],
    )
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 1], [True, False])
    assert data.first_observation.tolist() == [1, 0]


def test_observation_alone_comes_before_the_action(read):
    data = read(without("next_observation"))
    assert (data.first_observation.tolist(), data.observation.tolist()) == ([1, 0], [0, -1, -1, -1])


def test_next_observation_alone_shows_nothing_first(read):
    data = read(without("observation"))
    assert (data.first_observation.tolist(), data.observation.tolist()) == ([-1, -1], [0, -1, 1, 1])


def test_a_truncated_episode_has_not_ended_unless_both_flags_are_set(read):
    data = read("action,reward,next_observation,terminated,truncated\na,0,x,0,1\na,0,x,1,1\na,0,x,0,0\n")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([1, 1, 1], [False, True, False])


def test_words_that_pandas_takes_for_missing_stay_names(read):
    data = read("action,reward,next_observation\nNone,0,NA\nnull,0,EU\n")
    assert (data.actions, data.observations) == (("None", "null"), ("EU", "NA"))


def test_accents_match_however_they_are_encoded(read):
    assert read("action,reward,observation\nr\u00e9parer,0,x\nre\u0301parer,0,x\n").actions == ("réparer",)


@pytest.mark.parametrize("twin", ["Run", "run.", "ｒｕｎ"])
def test_names_that_look_alike_are_pointed_out(read, twin):
    with pytest.warns(UserWarning, match="look alike"):
        assert len(read(CLEAN.replace("repair", twin)).actions) == 2


def test_a_column_that_might_label_episodes_is_pointed_out(read):
    with pytest.warns(UserWarning, match=r"one long episode.*\(machine\)"):
        assert read("machine,action,reward,observation\n1,a,0,x\n2,a,0,x\n").num_episodes == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "has a header, but no steps"),
        (without("reward"), "no reward column"),
        (without("observation", "next_observation"), "no observation or next_observation column"),
        (CLEAN.replace("-10", "NaN"), "line 3: reward 'NaN' is not a finite number"),
        ("Title\n\n" + CLEAN.replace("-10", ""), "line 5: the empty reward"),
        (CLEAN.replace("-10", '"1,200"'), "line 3: reward '1,200' is ambiguous"),
        (CLEAN.replace("repair", ""), "line 3: the empty action"),
        (CLEAN.replace("true", "maybe"), "line 4: terminated 'maybe' is neither true nor false"),
        (CLEAN.replace("0.25", "25"), "line 3: probability '25' must be above 0 and at most 1"),
        (CLEAN.replace("1,1,", "1,0,"), "line 3: step '0' occurs twice"),
        (CLEAN.replace("1,1,noisy", "1,1,quiet"), "line 3: observation 'quiet' is not the previous step's"),
        (CLEAN.replace("-10", "-10,5"), "line 3: there are more cells than headers"),
        (CLEAN.replace("-10", "-10,5,5"), "line 3"),
        (CLEAN.replace("terminated", "done"), "rename the column done to terminated"),
        (CLEAN.replace("probability", "Reward"), "two columns named reward"),
        ("action,reward,observation\n" + "".join(f"a,0,{i}.5\n" for i in range(99)), "into a few bins"),
    ],
    ids=lambda text: text[:30],
)
def test_faults_name_their_cause_and_line(read, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(ValueError, match="save it as CSV UTF-8"):
        read(CLEAN, "utf-16")


@pytest.mark.parametrize(
    ("header", "sensors"),
    [
        ("observation_heat,observation_noise", ("heat", "noise")),
        ("Observation 1,Observation 2", ("1", "2")),
        ("observation0,observation1", ("0", "1")),
    ],
)
def test_a_column_for_each_sensor(read, header, sensors):
    data = read(f"action,reward,{header}\nrun,1,hot,3\nrun,1,cold,\nrun,1,hot,10\n")
    assert (data.sensors, data.observations) == (sensors, (("cold", "hot"), ("3", "10")))
    assert (data.first_observation.tolist(), data.observation.tolist()) == (
        [[1, 0]],
        [[0, -1], [1, 1], [-1, -1]],
    )


def test_a_plain_observation_beside_sensors_is_pointed_out(read):
    with pytest.warns(UserWarning, match="To read time too"):
        assert read("action,reward,observation,observation_time\nrun,1,hot,9:00\n").sensors == ()
