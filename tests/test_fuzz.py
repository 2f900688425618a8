"""Seeded damage to files. A reader has to refuse it in its own words, or read what the file now says."""

import io
import random
import re
import traceback
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmal as jm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROUNDS = 500

# Every payoff is 11 or more and stands once, so that it can be traced into the game.
TEXTS = {
    "payoffs.nfg": 'NFG 1 R "t" { "p" "q" } { 2 3 }\n11 12 13 14 15 16 17 18 19 20 21 22\n',
    "outcomes.nfg": 'NFG 1 R "" { "p" "q\\"" } { { "a" "b" } { "x" } } "note"\n{ { "" 11, 12 } { "o" 13 14 } } 2 1\n',
    "normal.tsv": "a_p\ta_q\tu_p\tu_q\tnote\na\tx\t11\t12\tgood\na\ty\t13\t14\t\nb\tx\t15\t16\t\nb\ty\t17\t18\tbad\n",
    "lists.csv": "state,a_p,a_q,u_p,u_q,to_state\ndelta,,,0.9,0.8,\n"
    's,a,x,11,12,"s: 0.25, t: 3/4"\ns,a,y,13,14,s\ns,b,x,15,16,t: 0.5\ns,b,y,17,18,s\nt,b,x,19,20,t\nt,b,y,21,22,s\n',
    "columns.csv": "A title\nstate;a_p;u_p -> s;u_p -> t;phi_s;phi_t;legal_p;initial\n"
    "s;a;11;12;0,5;0,5;1;1\ns;b;13;14;1;0;0;1\nt;a;15;16;0;1;1;0\nt;b;17;18;1/4;3/4;1;0\n",
    "matrix.csv": ",x,y,z\na,11,12,13\nb,14,15,16\n",
}
PIECES = [*"{}\",;:'\n\r\t 01-−/.e\\\0é٣", "", "1e999", "1e308", "nan", "delta", "a_", "u_", "phi_", " -> ", "9" * 400]


def read(path, content):
    """The game, or None after a refusal that the library itself worded."""
    path.unlink(missing_ok=True)  # Overwriting waits for the disk.
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = path
    if path.name == "matrix.csv":
        source = [path, path.with_name("other.csv")]
        source[1].unlink(missing_ok=True)
        source[1].write_text("1,2,3\n4,5,6\n")
    try:
        return jm.read_game(source)
    except ValueError as error:
        origin = traceback.extract_tb(error.__cause__.__traceback__)[-1]
        assert Path(jm.__file__).parent in Path(origin.filename).parents and origin.line.startswith("raise"), content
        assert str(error).startswith(f"Cannot read {path}") and len(str(error.__cause__)) < 1000, content
        return None


def damaged(text, rng, pieces=PIECES):
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        piece = rng.choice(pieces) if rng.random() < 0.8 else text[other : other + rng.randint(1, 20)]
        text = text[:at] + piece + text[at + rng.choice([0, 0, 1, 1, 8]) :]
    return text


def same(one, other):
    equal = jax.tree.structure(one) == jax.tree.structure(other)
    return equal and all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))


def payoffs(game):
    return np.array(game.rewards if isinstance(game, jm.MarkovGame) else game.payoffs)


@pytest.mark.parametrize("name", TEXTS)
def test_damaged_text_gives_only_clear_errors(tmp_path, name):
    rng = random.Random(0)
    refused = sum(read(tmp_path / name, damaged(TEXTS[name], rng)) is None for _ in range(ROUNDS))
    assert ROUNDS / 3 < refused < ROUNDS


@pytest.mark.parametrize("name", TEXTS)
def test_a_mistyped_payoff_is_refused_or_changes_that_payoff_alone(tmp_path, name):
    rng, text = random.Random(0), TEXTS[name]
    before, accepted = payoffs(read(tmp_path / name, text)), 0
    for _ in range(ROUNDS):
        old = rng.choice(re.findall(r"(?<!\.)\b[12]\d\b", text))
        new = damaged(old, rng, [*"0189.-+e %$_x(", "", "inf", "nan"])
        if (game := read(tmp_path / name, text.replace(old, new))) is not None:
            np.testing.assert_array_equal(payoffs(game), np.where(before == int(old), float(new), before), new)
            accepted += 1
    assert accepted > ROUNDS / 20


def test_a_stray_quotation_mark_loses_no_rows(tmp_path):
    rng, text, refused = random.Random(0), TEXTS["normal.tsv"], 0
    before = payoffs(read(tmp_path / "game.tsv", text))
    for at in rng.sample(range(len(text)), min(ROUNDS, len(text))):
        game = read(tmp_path / "game.tsv", text[:at] + '"' + text[at:])
        assert game is None or np.array_equal(payoffs(game), before), at
        refused += game is None
    assert refused > 30


def test_damaged_workbooks(tmp_path):
    rng, path = random.Random(0), tmp_path / "game.xlsx"
    jm.write_game(game := read(tmp_path / "lists.csv", TEXTS["lists.csv"]), path)
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    refused = 0
    for _ in range(ROUNDS // 2):
        # The archive's checksums leave only two outcomes for damaged bytes.
        found = read(path, damaged(content, rng, [b"", b"\0", b"\xff", b"PK"]))
        assert found is None or same(found, game)
        chosen, repacked = rng.choice(["xl/worksheets/sheet1.xml"] * 8 + list(parts)), io.BytesIO()
        with zipfile.ZipFile(repacked, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, damaged(part, rng, [*'<>"/AZ019-', "", "9999999"]) if name == chosen else part)
        refused += read(path, repacked.getvalue()) is None
    assert refused > ROUNDS / 5


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".nfg"])
def test_any_names_come_back_or_are_refused_on_writing(tmp_path, suffix):
    rng, path, written = random.Random(0), tmp_path / f"game{suffix}", 0
    pieces = [*"aA1ß", "ss", "=", "1.0", "NA", "#N/A", "_x000A_", "\ufeff", "\x85", "end", "state", *PIECES[:-1]]
    arrays = np.random.default_rng(0).dirichlet([1, 1], (3, 2, 2, 2))

    def names():
        pair = ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(2)]
        return pair if pair[0] != pair[1] and rng.random() < 0.5 else ["one", "two"]

    for _ in range(ROUNDS // 2):
        labels = {"player_names": names(), "action_names": (names(), names())}
        if suffix == ".nfg" or rng.random() < 0.3:
            game = jm.NormalFormGame(arrays[0, 0], **labels)
        else:
            moves = rng.choice([{"transitions": arrays[2]}, {"successors": arrays[2].argmax(-1)}])
            by_next = rng.random() < 0.5
            rewards = arrays[:2] if by_next else arrays[:2, ..., 0]
            game = jm.MarkovGame(rewards, next_state_rewards=by_next, state_names=names(), **moves, **labels)
        try:
            jm.write_game(game, path)
        except ValueError as error:
            assert "name" in str(error)
        else:
            assert same(jm.read_game(path), game), (labels, game.state_names)
            written += 1
    assert written > ROUNDS / 10
