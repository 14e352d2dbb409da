"""A valid file, cut or mutated at random, gives a result or a ValueError, and nothing else."""

import gzip
import io
import random
import re
import warnings
from functools import partial

import pandas as pd
import pytest

import torchwfa

LOG = """\
Pumps
episode,step,observation_heat,observation_sound,action,reward,terminated,probability,note
1,2024-01-01 10:00 UTC,60.5,hum,run,2.5,false,0.75,"a, b"
1,2024-01-02 10:00 UTC,,knock,repair,-10,false,0.25,
1,2024-01-03 10:00 UTC,71.25,,run,2.5,true,0.75,1
2,2024-01-01 10:00 UTC,58.5,hum,run,-0.5,false,0.75,
"""
UNMAPPED = "# episode;t;observation;action;cost;fin\n" + "".join(
    f"{n // 3};{2 - n % 3};{n % 2};1.0e+00;{n},5;{int(n % 3 == 2)}\n" for n in range(6)
)
POMDP = """\
discount: 0.9
values: cost
states: left right
actions: 2
observations: hum knock
start: 0.5 0.5
T: 0 identity
T: 1 : * uniform
T: 1 : left reset
O: * 0.85 0.15 0.15 0.85
O: 1 : right : hum 0.15 # again
R: * : * : * : * 1
R: 1 : left : right -10 2.5
"""
ATT = "0 1 1 0.5\n0 2 0 1.5\n1 1 2 2.25\n2 1 1\n1 0.75\n2\n"
STRINGS = "3 2\n2 0 1\n0\n3 1 1 0\n"
MODEL = """\
I: (state)
(0) 1.0
F: (state)
(0) 0.5
(1) 1.0
S: (state,symbol)
(0,0) 0.25
(0,1) 0.75
T: (state,symbol,state)
(0,0,0) 1.0
(0,1,1) 1.0
"""
WORDS = [
    *b'0 1 -1 7 0.5 1e308 1e999 1e-999 nan inf none null true * : , ; " # ( ) { } [ ] [1] T R start'.split(),
    *(
        b"",
        b" ",
        b"\n",
        b"\r",
        b"\t",
        b"\0",
        b"\xff",
        b"9" * 19,
        b"9" * 400,
        b"9" * 5000,
        b"Total",
        b"2024Q1",
    ),
    *(text.encode() for text in ("²", "٣", "−", "\ufeff", "\u2028", "9999999999 days", "9999-W99", "1E+99")),
]


def written(method, **options):
    getattr(pd.read_csv(io.StringIO(LOG), skiprows=1), method)(file := io.BytesIO(), **options)
    return file.getvalue()


FILES = {
    "log.csv": (torchwfa.read_log, LOG.encode, 100),
    "unmapped.csv": (torchwfa.read_log, UNMAPPED.encode, 100),
    "log.csv.gz": (torchwfa.read_log, partial(gzip.compress, LOG.encode(), mtime=0), 30),
    "log.jsonl": (torchwfa.read_log, partial(written, "to_json", orient="records", lines=True), 50),
    "log.xlsx": (torchwfa.read_log, partial(written, "to_excel"), 20),
    "log.parquet": (torchwfa.read_log, partial(written, "to_parquet"), 30),
    "tiger.pomdp": (torchwfa.read_pomdp, POMDP.encode, 400),
    "arcs.txt": (torchwfa.read_att, ATT.encode, 200),
    "strings.train": (torchwfa.read_pautomac, STRINGS.encode, 200),
    "model.txt": (torchwfa.read_pautomac_model, MODEL.encode, 400),
}


def mutated(content, rng):
    for _ in range(rng.randint(1, 3)):
        pieces = rng.choice([re.split(rb"([\s,;:()]+)", content), content.splitlines(True) or [b""]])
        i, j, at = rng.randrange(len(pieces)), rng.randrange(len(pieces)), rng.randint(0, len(content))
        content = rng.choice(
            [
                content[:at],
                content[:at] + rng.choice(WORDS) + content[at:],
                content[:at] + rng.randbytes(1) + content[at + 1 :],
                *(
                    b"".join([*pieces[:i], new, *pieces[i + 1 :]])
                    for new in (b"", pieces[j], *rng.sample(WORDS, 3))
                ),
            ]
        )
    return content


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_gives_a_result_or_a_value_error(name, tmp_path):
    (read, make, trials), path, rng, refused = FILES[name], tmp_path / name, random.Random(0), 0
    warnings.simplefilter("ignore", UserWarning)
    path.write_bytes(valid := make())
    assert read(path) is not None
    for _ in range(trials):
        path.write_bytes(mutated(valid, rng))
        try:
            read(path)
        except ValueError:
            refused += 1
    assert refused > trials / 10
