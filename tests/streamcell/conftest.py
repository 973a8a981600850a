"""Fixtures of the backtest's and the report's tests."""

import json

import pytest

from streamcell.cli import main


@pytest.fixture
def backtest(tmp_path, monkeypatch, capsys):
    """Runs the command on a frame. Returns the figures, what it printed, or its one line of error."""
    monkeypatch.chdir(tmp_path)

    def backtest(frame, *arguments, fails=False, target="y", **saved):
        frame.to_csv("plant.csv", index=False, **saved)
        with pytest.raises(SystemExit) as ended:
            main(["backtest", "plant.csv", "--target", target, *arguments])
        out, err = capsys.readouterr()
        assert bool(ended.value.code) == fails, err
        if fails:
            assert err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return backtest
