import io

import pytest

from streamcell.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("backtest t.csv", "Missing option '--target' (see `streamcell backtest --help`)"),
        ("backtest t.csv --target b --inputs a --inputs=c", "--inputs is given 2 times"),
        ("backtest u.csv --target c --id a --labels u.csv --lab-header-row 9", "--lab-header-row is 9"),
        ("bactest", "Did you mean 'backtest'?"),
        ("run p.toml --workers 0", "Invalid value for '--workers'"),
        ("feed t.csv --topic t", "set --encoding"),
        ("feed t.csv --topic a/b", "--topic: "),
        ("train fuzzy t.csv --target b -o m --decimal x", '--decimal must be "." or ","'),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_option(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("Größe,b\n1,2\n", "cp1252")
    (tmp_path / "u.csv").write_text("Lab results\na,b\n1,2\n")
    with pytest.raises(SystemExit) as ended:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code
    assert message in line


@pytest.mark.parametrize(("arguments", "command"), [([], "backtest"), (["train"], "fuzzy")])
def test_no_command_lists_them(capsys, arguments, command):
    with pytest.raises(SystemExit):
        main(arguments)
    assert f"\n  {command} " in capsys.readouterr().err


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text(
        "流量,b\n" + "".join(f"{n % 7},{n % 7 * 2}\n" for n in range(60)), "utf-8"
    )
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit) as ended:
        main(["backtest", str(tmp_path / "t.csv"), "--target", "b"])
    assert ended.value.code == 0
    assert rb"Inputs: \u6d41\u91cf." in terminal.buffer.getvalue()
