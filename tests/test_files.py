import zipfile
from pathlib import Path
from types import SimpleNamespace

import jax
import nashpy
import numpy as np
import openpyxl
import pandas as pd
import pytest
import truth
from truth import KEY, close

import jaxmal as jm

AWKWARD = ["=1+1", "-x", "'quoted", 'a "b" \\', "a;b,c: 1", "007", "é $", "A", "a", "NA"]

TABLE = """state,a_row,a_col,u_row,u_col,to_state
delta,,,0.9,0.8,
calm,fish,fish,1.5,1.25,"calm: 0.25, storm: 0.75"
calm,fish,wait,2,0,calm
calm,wait,fish,0,2,storm: 1/2
calm,wait,wait,-0.5,0.5,calm
storm,wait,fish,0,-3,storm
storm,wait,wait,0,0,calm
"""
NFG = 'NFG 1 R "t" { "one" "t\\"wo" } { { "a" "b" } { "x" "y" "z" } } "note"\n'
NFG += '{ { "" 1, -1/2 } { "o" 2.5e0 3 } } 1 2 0 1 2 2'


def read(tmp_path, text, name="game.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return jm.read_game(tmp_path / name, **options)


def same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)


def games():
    rewards, transitions, _ = truth.random_arrays(0, (3, 2), 10)
    names = {"player_names": AWKWARD[:2], "action_names": (AWKWARD[7:], AWKWARD[3:5])}
    legal = np.arange(30).reshape(10, 3) % 4 > 0, np.ones((10, 2))
    yield jm.NormalFormGame(rewards[:, 0] * 1e-9, **names)
    yield jm.games.random_game(KEY, (2, 1, 3))
    yield jm.PopulationGame(rewards[0, :3, :, 0])
    yield jm.MarkovGame(
        rewards, transitions, (0.9, 0.1), transitions[0, 0, 0], legal=legal, state_names=AWKWARD, **names
    )
    yield jm.with_memory(jm.games.stag_hunt(), 1, discount=0.5)
    yield jm.games.ecological_public_good()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".nfg"])
@pytest.mark.parametrize("x64", [True, False])
def test_write_then_read_is_the_identity(tmp_path, suffix, x64):
    with jax.enable_x64(x64):
        for game in games():
            if suffix == ".nfg" and game.player_names == tuple(AWKWARD[:2]) and not game.has_states:
                game = jm.NormalFormGame(game.payoffs, action_names=(AWKWARD[7:], ['a "b" \\c', AWKWARD[4]]))
            if suffix != ".nfg" or isinstance(game, jm.NormalFormGame):
                jm.write_game(game, tmp_path / f"game{suffix}")
                same(jm.read_game(tmp_path / f"game{suffix}"), game)


def test_names_never_become_formulas(tmp_path):
    game = jm.NormalFormGame(-np.ones((2, 2, 2)), action_names=["=1+1", "@x"])
    jm.write_game(game, tmp_path / "game.xlsx")
    jm.write_game(game, tmp_path / "game.csv")
    assert {cell.data_type for row in openpyxl.load_workbook(tmp_path / "game.xlsx").active for cell in row} == {
        "s",
        "n",
    }
    assert (tmp_path / "game.csv").read_text().splitlines()[2] == "'=1+1,'@x,-1.0,-1.0"


def test_a_refused_write_keeps_the_old_file(tmp_path):
    (tmp_path / "game.nfg").write_text("old")
    with pytest.raises(ValueError, match="use .csv"):
        jm.write_game(jm.games.common_interest(), tmp_path / "game.nfg")
    assert (tmp_path / "game.nfg").read_text() == "old"


def test_the_three_forms_of_nfg(tmp_path):
    game = read(tmp_path, NFG, "game.nfg")
    close(game.payoffs, [[[1, 0, 2.5], [2.5, 1, 2.5]], [[-0.5, 0, 3], [3, -0.5, 3]]], 0)
    assert game.player_names == ("one", 't"wo') and game.action_names[1] == ("x", "y", "z")
    payoffs = "1 -0.5 2.5 3 0 0 1 -1/2 2.5 3 2.5 3"
    for strategies in ("{ 2 3 }", '{ { "" "" } { "x" "x" "z" } } ""'):
        close(
            read(tmp_path, f'\ufeffNFG 1 D "" {{ "" "" }}\r\n{strategies}\r\n{payoffs}', "game.NFG").payoffs,
            game.payoffs,
            0,
        )


def test_a_long_table(tmp_path):
    game = read(tmp_path, TABLE)
    assert game.state_names == ("calm", "storm", "end") and game.action_names == (("fish", "wait"),) * 2
    close(game.transitions[0], [[[0.25, 0.75, 0], [1, 0, 0]], [[0, 0.5, 0.5], [1, 0, 0]]], 0)
    close([*game.discount, game.rewards[1][1, 1, 0], game.transitions[2, ..., 2].min()], [0.9, 0.8, -3, 1], 0)
    assert game.legal[0].tolist() == [[True, True], [False, True], [True, True]]
    same(jm.read_game(pd.read_csv(tmp_path / "game.csv")), game)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "My game, version 2\n\n" + text.replace("\ncalm,wait,wait", "\n,,,,,\n\ncalm,wait,wait"),
        lambda text: text.replace(",", ";").replace("; storm", ", storm").replace(".", ","),
        lambda text: (
            text.replace(",", " , ").replace("a_row", "A_row").replace("u_col", "U_COL").replace("state", "State")
        ),
        lambda text: (
            text.replace("storm , wait", "Storm,WAIT")
            .replace("storm,wait,wait", "Storm,WAIT,wait")
            .replace("delta", "Delta")
        ),
    ],
    ids=["windows", "title", "decimal commas", "spaces", "case"],
)
def test_tables_as_people_save_them(tmp_path, change):
    same(read(tmp_path, change(TABLE)), read(tmp_path, TABLE))


def test_payoff_matrices(tmp_path):
    first, second = (pd.DataFrame(table, ["up", "down"], [1, 2, 3]) for table in np.arange(12.0).reshape(2, 2, 3) / 2)
    with pd.ExcelWriter(tmp_path / "game.xlsx") as book:
        first.to_excel(book, sheet_name="us", startrow=2, startcol=1)
        book.sheets["us"]["A1"] = "Our payoffs"
        second.to_excel(book, sheet_name="them", header=False, index=False)
    first.to_csv(tmp_path / "us.csv", sep=";", decimal=",")
    second.to_csv(tmp_path / "them.csv", header=False)
    expected = jm.NormalFormGame(
        (first.values, second.values), player_names=("us", "them"), action_names=(first.index, first.columns)
    )
    same(jm.read_game(tmp_path / "game.xlsx"), expected)
    same(jm.read_game([tmp_path / "us.csv", tmp_path / "them.csv"]), expected)
    with pytest.raises(ValueError, match="same, in one order"):
        jm.read_game([first, second[::-1]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.nfg", 'NFG 1 R "" { "a" "b" } { 2 2 } 1 2 3', "3 payoffs.*need 8"),
        ("a.nfg", NFG + " 1", "7 outcome numbers.*need 6"),
        ("a.nfg", NFG[:-1] + "3", "from 0 to 2"),
        ("a.nfg", 'NFG 1 R "" { "a" "b" } { 99999 99999 }', "limit"),
        ("a.nfg", NFG.replace("1/2", "1/0"), "payoff 2 has '-1/0', but needs a number"),
        (
            "a.csv",
            TABLE.replace("calm,fish,wait,2,0,calm\n", ""),
            "no row for state = calm, a_row = fish, a_col = wait",
        ),
        ("a.csv", TABLE + "storm,wait,fish,0,0,calm", "row 9 repeats state = storm, a_row = wait, a_col = fish"),
        ("a.csv", TABLE.replace("2,0,calm", "2,0,clam"), "row 4 leads to 'clam'"),
        ("a.csv", TABLE.replace("2,0,calm", "2,,calm"), "row 4, column u_col, has nothing"),
        ("a.csv", TABLE.replace("0.75", "0.85"), "row 3.*at most 1"),
        ("a.csv", TABLE.replace("1.25", '"1,250"'), "1,250 is ambiguous"),
        ("a.csv", TABLE.replace("1.25", "1,25"), "row 3"),
        ("a.csv", "a_x;u_x\none;1.250\ntwo;3", 'ambiguous.*decimal="."'),
        ("a.csv", "a_x,u_x\none,1,5\ntwo,3", "row 2 has more cells"),
        ("a.csv", TABLE.replace("u_col", "u_column"), "u_column"),
        ("a.csv", "state,a_x,u_x,phi_r,phi_s,phi_t\nr,a,0,.33,.33,.33\ns,a,0,1,0,0\nt,a,0,1,0,0", "as if by rounding"),
        ("a.csv", TABLE.replace("storm: 0.75", "calm: 0.75"), "row 3 leads to 'calm' twice"),
        ("a.csv", "state,a_x,u_x,to_state,legal_y\ns,a,0,s,1", "legal_y, but no a_ column"),
        ("a.csv", "a_x,u_x,legal_x\na,0,1\nb,1,0", "none named state"),
        ("a.csv", "state,a_x,u_x,u_x -> s,to_state\ns,a,5,1,s", "row 2 has a u_x that is not the mean"),
        ("a.csv", 'a_x,u_x,note\na,0,"roughly\nb,1,\n', "never closed.*row 2"),
        ("a.csv", "a_x,u_x\na," + "1" * 100_000 + "x", "needs a number"),
        ("a.nfg", 'NFG 1 R "" {' + ' ""' * 70 + " } {" + " 1" * 70 + " }" + " 0" * 70, "70 players.*limit"),
        *[(f"a.{kind}", " \n", "it is empty") for kind in ("csv", "nfg", "gam")],
        ("a.csv", ",,\n,,", "it is empty"),
        ("a.csv", "4,2,3\n1,5,6", "one matrix of shape"),
        ("a.csv", ",l,r\nu,1,2\nd,3,4", "rows .'u', 'd'. and columns .'l', 'r'..*same actions down and across"),
        ("a.csv", ',l,r\nu,"(3, 3)","(0, 5)"\nd,"(5, 0)",x', "row 3 of a has 'x', but needs a pair"),
        ("a.csv", ',l,r\nu,"1.5,2","3,4"\nd,5,"7,8"', "row 3 of a has '5', but needs a pair"),
        ("a.csv", "state,a_x,u_x,to_state\nr,a,0,\ns,a,1,", "to_state column is empty"),
        ("a.csv", "0,5;0,7\n0,3;0,5", 'ambiguous. Pass decimal=","'),
        ("a.csv", "0,1\n3,0\n5,1", 'labels or payoffs.*labels="none"'),
        ("a.csv", ",a,b,Total\na,1,2,3\nb,3,4,7\nTotal,4,6,10", "line named Total"),
        ("a.csv", ",a,b\na,,2\nb,3,", "row 2 of a has nothing"),
        ("a.gam", "2\n2 2\n1 2 3", "3 payoffs.*need 8"),
        ("a.xlsx", TABLE, "not an Excel workbook"),
        ("a.json", "", "extension"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_files_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, name)


def test_probabilities_left_over_on_purpose_end_the_game(tmp_path):
    for listed, left in [("calm: 0.99", 0.01), ("calm: 0.5; storm: 0.49", 0.01), ("calm:1/3,storm:1/3,", 1 / 3)]:
        game = read(tmp_path, TABLE.replace("calm: 0.25, storm: 0.75", listed))
        close(game.transitions[0, 0, 0, 2], left, 1e-15)


def test_numeric_labels_are_never_read_as_payoffs(tmp_path):
    tables = np.array([[[3, 0], [5, 1]], [[3, 5], [0, 1]]])
    frames = [pd.DataFrame(table, pd.Index([1.5, 2], name="price"), ["low", "high"]) for table in tables]
    close(jm.read_game(frames).payoffs, tables, 0)
    paths = [tmp_path / "us.csv", tmp_path / "them.csv"]
    for texts in ([f.to_csv() for f in frames], [pd.DataFrame(table).to_csv(index=False) for table in tables]):
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        with pytest.raises(ValueError, match="labels or payoffs"):
            jm.read_game(paths)


def test_oversized_files_are_refused(tmp_path):
    with open(tmp_path / "large.csv", "wb") as file:
        file.truncate(2**28 + 1)
    (tmp_path / "ragged.csv").write_text("1," * 10**4 + "\n1,1" * 10**4)
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.infolist()[0].file_size = 2**30 + 1
    for name, limit in [("large.csv", "256 MiB"), ("ragged.csv", "20,000,000 cells"), ("packed.xlsx", "1,024 MiB")]:
        with pytest.raises(ValueError, match=limit):
            jm.read_game(tmp_path / name)


def test_a_stray_cell_in_a_workbooks_far_corner_is_named(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a_x", "u_x"], ["one", 1]):
        book.active.append(row)
    book.active["XFD100000"] = "oops"
    book.save(tmp_path / "game.xlsx")
    with pytest.raises(ValueError, match="row 100000 has more cells"):
        jm.read_game(tmp_path / "game.xlsx")


def test_other_libraries_games():
    """Libraries that pip cannot install from wheels have stand-ins, with the attributes of the real classes."""
    payoffs = np.arange(72.0).reshape(3, 2, 3, 4)
    close(jm.convert_game(nashpy.Game(*payoffs[:2, 0])).payoffs, payoffs[:2, 0], 0)
    players = [SimpleNamespace(label="", strategies=[SimpleNamespace(label="s")] * count) for count in (2, 3, 4)]
    close(
        jm.convert_game(SimpleNamespace(to_arrays=lambda: payoffs.astype(object), players=players)).payoffs, payoffs, 0
    )
    ecology = jm.games.ecological_public_good()
    environment = SimpleNamespace(
        T=ecology.transitions, R=np.array(ecology.rewards), Aset=["CD"] * 2, Sset=ecology.state_names
    )
    same(jm.convert_game(environment, discount=0.9), ecology)
    with pytest.raises(TypeError, match="Nashpy"):
        jm.convert_game(payoffs)


def test_quantecon_with_three_players():
    theory = pytest.importorskip("quantecon.game_theory")
    payoffs = np.arange(72.0).reshape(3, 2, 3, 4)
    own_first = [theory.Player(table.transpose(np.roll(range(3), -k))) for k, table in enumerate(payoffs)]
    close(jm.convert_game(theory.NormalFormGame(own_first)).payoffs, payoffs, 0)


def test_open_spiel():
    pyspiel = pytest.importorskip("pyspiel")
    game = jm.convert_game(pyspiel.load_game("matrix_pd"))
    close(game.payoffs[0], [[5, 0], [10, 1]], 0)
    assert game.action_names[1] == ("Cooperate", "Defect")
    assert jm.convert_game(pyspiel.load_game("matching_pennies_3p")).num_actions == (2, 2, 2)
    with pytest.raises(ValueError, match="one simultaneous move"):
        jm.convert_game(pyspiel.load_game("kuhn_poker"))


def test_a_gam_file_as_quantecon_writes_it(tmp_path):
    theory, payoffs = pytest.importorskip("quantecon.game_theory"), np.arange(72.0).reshape(3, 2, 3, 4)
    text = theory.to_gam(theory.NormalFormGame(np.moveaxis(payoffs, 0, -1)))
    close(read(tmp_path, text, "game.gam").payoffs, payoffs, 0)


@pytest.mark.parametrize("name", ["a  b", " a", "é", "a\tb", "a\\", "a\\\\b", 'a\\"b'])
def test_a_name_that_gambit_would_change_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="Gambit would not read"):
        jm.write_game(jm.NormalFormGame([[1, 2]], action_names=[name, "z"]), tmp_path / "game.nfg")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("data/version_1/*")), ids=lambda path: path.name)
def test_files_written_by_the_first_release_open_whole(path):
    same(jm.read_game(path), list(games())[int(path.stem)])


DILEMMA, RATES = [[[3, 0], [5, 1]], [[3, 5], [0, 1]]], [[[0.5, 0.7], [0.3, 0.5]]]


@pytest.mark.parametrize(
    ("text", "options", "payoffs"),
    [
        (',C,D\nC,"(3, 3)","(0, 5)"\nD,"(5, 0)","(1, 1)"', {}, DILEMMA),
        (',,Bob,\n,,C,D\nAnn,C,"3, 3","0, 5"\n,D,"5, 0","1, 1"', {}, DILEMMA),
        ("\tC\tD\nC\t3,3\t0,5\nD\t5,0\t1,1", {}, DILEMMA),
        ("   C    D\nC  3,3  0,5\nD  5,0  1,1", {}, DILEMMA),
        ("C D\nC (3, 3) (0, 5)\nD (5, 0) (1, 1)", {}, DILEMMA),
        (";C;D\nC;2,1;0,0\nD;0,0;1,2", {"decimal": "."}, [[[2, 0], [0, 1]], [[1, 0], [0, 2]]]),
        (";C;D\nC;0,5;0,7\nD;0,3;0,5", {"decimal": ","}, RATES),
        ('"C" "D"\n"C" 0.5 0.7\n"D" 0.3 0.5', {}, RATES),
        (",C,D\nC,-,70%\nD,30%,-", {}, RATES),
        ("C,D\n0.5, 0.7\n0.3, 0.5", {}, RATES),
        ("# made by savetxt\n5.0e-01 7.0e-01\n3.0e-01 5.0e-01", {}, RATES),
        ("0,1\n0.5,0.7\n0.3,0.5", {"labels": "columns"}, RATES),
    ],
)
def test_one_matrix_as_people_save_it(tmp_path, text, options, payoffs):
    game = read(tmp_path, text, "game.txt", **options)
    close(game.payoffs, payoffs, 1e-15)
    assert set(game.action_names) == {("C", "D") if "C" in text else ("0", "1")}


def test_workbooks_with_pairs_notes_and_formulas(tmp_path):
    def opened(*sheets):
        book = openpyxl.Workbook()
        for rows in sheets:
            list(map(book.create_sheet().append, rows))
        book.save(tmp_path / "game.xlsx")
        return jm.read_game(tmp_path / "game.xlsx")

    pairs, notes = [["2,1", "0,0"], ["0,0", "1,2"]], [["made in", 2026], ["=NOW()"], ["by us"]]
    close(opened(notes, pairs).payoffs, jm.games.battle_of_the_sexes().payoffs, 0)
    close(opened(*DILEMMA, notes).payoffs, DILEMMA, 0)
    for sheets, words in [
        ([pairs, pairs], "2,1 is ambiguous"),
        ([[["=1", "=2"], *DILEMMA[0]]] * 2, "cell A1 of Sheet1 is a formula without a stored value"),
        ([DILEMMA[0], [["a", "b"], ["c", "d"]]], "shapes"),
        ([], "it is empty"),
    ]:
        with pytest.raises(ValueError, match=words):
            opened(*sheets)


def test_sgamesolvers_spellings_and_both_spellings_of_an_accent(tmp_path):
    expected = read(tmp_path, TABLE.replace("storm", "caf\u00e9"))
    for listed in "{calm: 0.25, storm: 0.75}", "{'calm': 0.25, 'storm': 0.75}", '""calm"": 0.25, ""storm"": 0.75':
        text = TABLE.replace("calm: 0.25, storm: 0.75", listed).replace("\nstorm,wait,fish", "\ncaf\u00e9,wait,fish")
        same(read(tmp_path, text.replace("storm", "cafe\u0301")), expected)
    close(read(tmp_path, TABLE.replace("storm: 1/2", "")).transitions[0, 1, 0], [0, 0, 1], 0)
